"""What the reader of a `quant_method` is given, and what it must do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

from mlc_paged.compiler.checkpoints.safetensors_file import FileTensor
from mlc_paged.compiler.checkpoints.stored_tensor import FLOAT_DTYPES, StoredTensor
from mlc_paged.errors import UserError

SCALE_DTYPES = (*FLOAT_DTYPES, "F8_E4M3", "F8_E8M0")
WHOLE = 2**31  # as the size of a block: all of a matrix's rows, or of its columns

Block = tuple[int, int]  # the rows and the columns that share a scale
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)


class Module:
    """The tensors of one module. Those that no reader takes are left in `parts`."""

    def __init__(self, name: str, parts: dict[str, FileTensor]) -> None:
        self.name = name
        self.parts = parts

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def take(
        self, part: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> FileTensor:
        """A None in `shape` stands for any size."""
        name = f"{self.name}.{part}"
        if part not in self.parts:
            raise UserError(f"the quantization config calls for {name}, which the weights lack.")
        tensor = self.parts.pop(part)
        if tensor.dtype not in dtypes:
            raise UserError(f"{name} is stored as {tensor.dtype}, and not {' or '.join(dtypes)}.")
        wanted = tensor.shape if shape is None else shape
        fits = len(wanted) == len(tensor.shape) and all(
            size in (None, actual) for size, actual in zip(wanted, tensor.shape, strict=True)
        )
        if not fits or 0 in tensor.shape:
            sizes = ", ".join(str(size or "any") for size in wanted)
            raise UserError(
                f"{name} has shape {list(tensor.shape)}, but the quantization config implies "
                f"[{sizes}]."
            )
        return tensor

    def take_scales(
        self, part: str, shape: tuple[int, ...], blocks: Collection[Block]
    ) -> tuple[FileTensor, Block]:
        """Also gives which of the config's `blocks` they are for, in a matrix of this shape."""
        scales = self.take(part, SCALE_DTYPES)
        counts = (*scales.shape, 1, 1)[:2] if len(scales.shape) <= 2 else None
        within = {(min(rows, shape[0]), min(columns, shape[1])) for rows, columns in blocks}
        fitting = [block for block in within if num_blocks(shape, block) == counts]
        if len(fitting) != 1:
            implied = " or ".join(str(list(num_blocks(shape, block))) for block in sorted(within))
            raise UserError(
                f"{self.name}.{part} has shape {list(scales.shape)}, but the quantization config "
                f"implies {implied}."
            )
        return scales, fitting[0]


def num_blocks(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def setting(settings: dict[str, Any], name: str, allowed: Collection[Any], default: Any) -> Any:
    """In lower case, if it is a text."""
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(allowed):
        raise UserError(
            f"the quantization config's {name} is {value!r}, and only "
            f"{', '.join(map(repr, allowed))} can be read."
        )
    return value


def size_setting(name: str, value: Any) -> int:
    """-1 stands for a whole row."""
    if type(value) is not int or not (value > 0 or value == -1):
        raise UserError(f"the quantization config's {name} is {value!r}, and must be a size.")
    return WHOLE if value == -1 else value


def block_setting(name: str, value: Any) -> Block:
    if not isinstance(value, list) or len(value) != 2:
        raise UserError(f"the quantization config's {name} is {value!r}, and must be two sizes.")
    return size_setting(name, value[0]), size_setting(name, value[1])


class Method(ABC):
    """Making one checks the settings, before any weights are downloaded."""

    default_dtype: ClassVar[str | None] = None
    """Of the model, where config.json names none."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def read(self, module: Module) -> StoredTensor | None:
        """None for a module that was left in floats."""

    def read_stacks(self, module: Module) -> dict[str, StoredTensor]:
        """Those of its parameters that hold a matrix for each expert, by their names in it."""
        return {}
