import pytest

from tests.kernels.harness import Shape, layer_for

# Between them: GQA with odd groups, MQA and MHA, every usual head size, every storage dtype,
# and windows longer than a split and shorter than a draft.
SHAPES = [
    Shape(9, 3, 64, "bfloat16"),
    Shape(28, 4, 128, "float16"),
    Shape(40, 8, 80, "bfloat16"),
    Shape(8, 2, 64, "float16", window=300),
    Shape(8, 2, 32, "float16", window=4),
    Shape(8, 1, 256, "bfloat16", window=300),
    Shape(32, 32, 96, "float16"),
    Shape(24, 1, 16, "float16"),
    Shape(4, 2, 12, "float32"),
    Shape(32, 8, 128, "bfloat16", fp8=True),
    Shape(8, 2, 64, "float16", window=300, fp8=True),
    Shape(6, 2, 80, "float16", fp8=True),
    Shape(16, 2, 512, "bfloat16"),
    Shape(3, 1, 320, "float16", window=300, fp8=True),
]


@pytest.fixture
def layer(machine, cache_type):
    return layer_for(machine, cache_type, SHAPES[0])


@pytest.fixture
def float16_layer(machine, cache_type):
    return layer_for(machine, cache_type, SHAPES[1])


def takes_turns(any_layer, cache_type, **_):
    """The shapes alternate between the caches. The first two are compiled for both anyway."""
    number = SHAPES.index(any_layer)
    if any_layer in (Shape(8, 2, 64, "float16", window=300), Shape(6, 2, 80, "float16", fp8=True)):
        return False  # other shapes have each of their traits
    return number < 2 or cache_type == ("flash-decoding", "vllm")[number % 2]


@pytest.fixture(
    params=[pytest.param(s, marks=pytest.mark.exhaustive(unless=takes_turns)) for s in SHAPES],
    ids=str,
)
def any_layer(request, machine, cache_type):
    if request.param.dim % machine.backend.head_dim_step(request.param.dim):
        pytest.skip("a build refuses this head size")
    return layer_for(machine, cache_type, request.param)
