"""Times our CUDA attention beside a peer's, and checks both in the same run.

Needs torch with CUDA.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarking import Report, graph_microseconds

from mlc_paged import cli
from mlc_paged.errors import UserError
from mlc_paged.runtime.device import Device
from mlc_paged.target import Target
from tir_kernels.layout import BLOCK_SIZES, MAX_DECODE_QUERIES, CacheLayout
from tir_kernels.tuning import Splitting, cuda_tuning

ROTATED_BYTES = 512 << 20  # read before a layer comes round again, so that L2 is cold
MAX_ERROR = 1e-2


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...]  # keys of each sequence, the queries' own included
    queries: int = 1


CASES = {
    **{
        f"{b}x{n}": Case((n,) * b)
        for b, n in [(1, 1024), (1, 32768), (8, 4096), (64, 1024), (64, 4096), (256, 1024)]
    },
    "skewed": Case((256,) * 63 + (32768,)),
    "8x4096q4": Case((4096,) * 8, 4),
    "64x1024q4": Case((1024,) * 64, 4),
    "64x1024q8": Case((1024,) * 64, 8),
    "prefill4x2048": Case((2048,) * 4, 2048),
    "prefill1x16384": Case((16384,), 16384),
}


@dataclass(frozen=True)
class Arguments:
    """Time paged attention in bfloat16, in CUDA graphs with a cold L2."""

    cases: tuple[str, ...] = tuple(CASES)
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    target: str = "cuda"
    """With a form like cuda:sm_90a and no GPU, only compiles into --libraries."""
    libraries: Path = Path("dist/benchmarks")
    """Kernels found here are not compiled again."""
    output: Path | None = None
    """A JSON file for the results."""


class Problem:
    """Random queries, keys and values, and the right answer for a sample of the rows."""

    def __init__(self, case: Case, args: Arguments) -> None:
        import torch

        self.case, self.args = case, args
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        self.q = normal(len(case.lengths) * case.queries, args.heads, args.head_dim)
        self.k, self.v = normal(2, sum(case.lengths), args.kv_heads, args.head_dim)
        self.num_bytes = self.k.nbytes + self.v.nbytes
        self.layers = max(2, ROTATED_BYTES // self.num_bytes)
        pairs = sum(case.queries * (n - (case.queries - 1) / 2) for n in case.lengths)
        self.flops = 4 * pairs * args.heads * args.head_dim

        self.rows = torch.linspace(0, case.queries - 1, min(case.queries, 32), device="cuda").long()
        answers = []
        for q, k, v in zip(
            self._sample(self.q),
            self.k.split(case.lengths),
            self.v.split(case.lengths),
            strict=True,
        ):
            scores = torch.einsum("qhgd,nhd->hgqn", q, k.double()) / math.sqrt(args.head_dim)
            future = (
                torch.arange(len(k), device="cuda") > (len(k) - case.queries + self.rows)[:, None]
            )
            answers.append(
                torch.einsum(
                    "hgqn,nhd->qhgd", scores.masked_fill(future, -math.inf).softmax(-1), v.double()
                )
            )
        self.answer = torch.stack(answers)

    def _sample(self, x: Any) -> Any:
        shape = (
            len(self.case.lengths),
            self.case.queries,
            self.args.kv_heads,
            -1,
            self.args.head_dim,
        )
        return x.reshape(shape)[:, self.rows].double()

    def pages(self, block_size: int) -> tuple[Any, Any, Any]:
        """A shuffled table, and keys and values as `[blocks, kv_heads, block_size, dim]`."""
        import torch

        counts = [n // block_size for n in self.case.lengths]
        order = torch.randperm(sum(counts), dtype=torch.int32, device="cuda")
        table = torch.nn.utils.rnn.pad_sequence(order.split(counts), batch_first=True)
        k, v = (
            x.unflatten(0, (-1, block_size))[order.argsort()].transpose(1, 2)
            for x in (self.k, self.v)
        )
        return table, k, v

    def measure(self, attend: Callable[[int], Any]) -> float:
        """Microseconds of `attend(layer)`, which gives the output."""
        outputs = [None]

        def call(layer: int) -> None:
            outputs[0] = attend(layer % self.layers)

        microseconds = graph_microseconds(
            [partial(call, layer) for layer in range(max(8, self.layers))]
        )
        error = ((self._sample(outputs[0]) - self.answer).norm() / self.answer.norm()).item()
        if not error < MAX_ERROR:
            raise RuntimeError(f"A kernel is wrong: its relative error is {error:.2g}.")
        return microseconds


def ours(
    problem: Problem, library: Any, block_size: int, splitting: Splitting
) -> Callable[[int], Any]:
    import torch

    case, args = problem.case, problem.args
    layout = CacheLayout(block_size, args.kv_heads, args.head_dim, "bfloat16", key_lanes=1)
    table, k, v = problem.pages(block_size)
    extents = (args.kv_heads, block_size, args.head_dim)
    index = torch.meshgrid(*(torch.arange(n, device="cuda") for n in extents), indexing="ij")
    cache = k.new_empty(problem.layers, len(k), layout.block_elements)
    cache[:, :, layout.key_index(*index)], cache[:, :, layout.value_index(*index)] = k, v
    kind = (
        "decode"
        if case.queries == 1
        else "multi_query"
        if case.queries <= MAX_DECODE_QUERIES
        else "prefill"
    )
    lengths = table.new_tensor(case.lengths)
    q = problem.q.flatten(1)
    plan = library[f"plan_{kind}"](
        lengths,
        table,
        torch.full_like(lengths, case.queries),
        len(q),
        splitting.num_tasks,
        splitting.min_keys,
    )
    out = torch.empty_like(q)

    def attend(layer: int) -> Any:
        library[f"attend_{kind}"](q, cache, layer, table, out, *plan)
        return out

    return attend


def torch_unpaged(problem: Problem) -> Callable[[int], Any] | None:
    """cuDNN on contiguous keys, where it has a kernel: equal lengths, and a plain mask."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    case = problem.case
    if len(set(case.lengths)) > 1 or 1 < case.queries < case.lengths[0]:
        return None
    copies = [
        [
            x.clone().unflatten(0, (len(case.lengths), -1)).transpose(1, 2)
            for x in (problem.q, problem.k, problem.v)
        ]
        for _ in range(problem.layers)
    ]

    def attend(layer: int) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                *copies[layer], is_causal=case.queries > 1, enable_gqa=True
            ).transpose(1, 2)

    return attend


def library_path(args: Arguments, target: Target, cache_type: str) -> Path:
    from mlc_paged.compiler.build import code_key

    shape = (args.heads, args.kv_heads, args.head_dim)
    path = args.libraries / "-".join(
        map(str, ("attention", target.arch, cache_type, *shape, f"{code_key()}.so"))
    )
    if not path.exists():
        from mlc_paged.compiler.library import compile_library
        from relax_models.attention_only import attention_module
        from relax_models.ops import make_ops

        args.libraries.mkdir(parents=True, exist_ok=True)
        compile_library(
            attention_module(make_ops(target.arch, BLOCK_SIZES[cache_type], *shape, "bfloat16")),
            target,
            path,
        )
    return path


def main(args: Arguments) -> None:
    target = Target.parse(args.target)
    if not target.on_gpu or not set(args.cases) <= set(CASES):
        raise UserError(f"This needs a CUDA --target, and --cases from: {' '.join(CASES)}.")
    paths = {cache_type: library_path(args, target, cache_type) for cache_type in BLOCK_SIZES}
    if reason := target.mismatch():
        print(f"Compiled into {args.libraries}. Not run: {reason}.")
        return
    import torch

    device, report = Device(on_gpu=True), Report(args.output, torch.cuda.get_device_name())
    libraries = {cache_type: device.open_library(path) for cache_type, path in paths.items()}
    splitting = cuda_tuning(target.arch, args.head_dim).splitting
    floats = torch.zeros(2**29, device="cuda")
    report.add(
        case="plain read", gb_per_s=floats.nbytes / graph_microseconds([floats.sum] * 4) / 1e3
    )
    for name in args.cases:
        problem = Problem(CASES[name], args)
        peer = torch_unpaged(problem)
        peer_us = problem.measure(peer) if peer else None
        for cache_type, library in libraries.items():
            us = problem.measure(ours(problem, library, BLOCK_SIZES[cache_type], splitting))
            rates = {
                "gb_per_s": problem.num_bytes / us / 1e3,
                "tflop_per_s": problem.flops / us / 1e6,
            }
            report.add(
                case=name,
                cache=cache_type,
                us=us,
                **rates,
                cudnn_us=peer_us,
                ratio=peer_us and peer_us / us,
            )


if __name__ == "__main__":
    with cli.reporting():
        main(cli.parse(Arguments))
