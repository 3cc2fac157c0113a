"""Makes the entries of a weight plan: matrices in their formats, tables and vectors."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from relax_models.sources import (
    ColumnOrder,
    Levels,
    Offset,
    Ones,
    Slice,
    Source,
    Tensor,
)
from relax_models.spec import ModelSpec
from relax_models.storage import Storage
from relax_models.weights import (
    FACTORS,
    ORDER,
    PART,
    TensorNames,
    WeightSpec,
)
from tir_kernels.backend import Backend
from tir_kernels.formats.base import PLAIN

EIGHT_BITS = Storage(scheme="int8")


def vector(name: str, sources: Sequence[Source], length: int) -> WeightSpec:
    return WeightSpec(name=name, shape=(length,), dtype="float32", sources=tuple(sources))


@dataclass(frozen=True, kw_only=True)
class WeightBuilder:
    spec: ModelSpec
    names: TensorNames
    backend: Backend
    dtype: str
    scheme: str
    storage: Mapping[str, Storage]

    def _split(
        self, modules: Sequence[str], suffix: str, rows: list[int], *columns: int
    ) -> list[Source]:
        """A source for each count of rows: from a module of its own, or from one that has all."""
        if len(modules) == len(rows):
            pairs = zip(modules, rows, strict=True)
            return [self._tensor(f"{module}.{suffix}", n, *columns) for module, n in pairs]
        (module,) = modules
        fused = self._tensor(f"{module}.{suffix}", sum(rows), *columns)
        return [
            Slice(source=fused, start=sum(rows[:part]), stop=sum(rows[: part + 1]))
            for part in range(len(rows))
        ]

    def _tensor(self, name: str, *shape: int) -> Source:
        tensor = Tensor(name=name, shape=shape)
        has_levels = len(shape) == 2 and self._storage(tensor).has_levels
        return Levels(source=tensor) if has_levels else tensor

    def _storage(self, source: Source) -> Storage:
        return self.storage.get(source.tensor.name, Storage(scheme=self.scheme))

    def _joined(
        self, name: str, sources: list[Source], *, is_gated: bool = False, norm: str | None = None
    ) -> Iterator[WeightSpec]:
        """One matrix of these rows, or a part for each run of them that is stored alike."""
        runs = [(storage, list(run)) for storage, run in itertools.groupby(sources, self._storage)]
        is_whole = len(runs) == 1
        if any(own.has_levels or (own.scheme == PLAIN and not is_whole) for own, _ in runs):
            norm = None  # the columns stay as they are
        for number, (storage, run) in enumerate(runs):
            own_name = name if is_whole else f"{name}{PART}{number}"
            yield self._stored(own_name, run, storage, is_gated and is_whole, norm)
            if storage.column_order:
                tensor = run[0].tensor
                yield vector(own_name + ORDER, [ColumnOrder(source=tensor)], tensor.shape[1])
        if norm and self.spec.lora_rank:
            tensor = sources[0].tensor
            yield vector(name + FACTORS, [Ones(source=tensor)], tensor.shape[1])

    def _stored(
        self,
        name: str,
        sources: list[Source],
        storage: Storage,
        is_gated: bool = False,
        norm: str | None = None,
    ) -> WeightSpec:
        # A float32 model's formats have bfloat16 scales, and checkpoints mostly have float16 ones.
        dtype = "float16" if storage.has_levels and self.dtype == "float32" else self.dtype
        matrix = self.backend.weight_formats[storage.scheme](
            out_features=sum(source.num_rows for source in sources),
            in_features=sources[0].tensor.shape[1],
            dtype=dtype,
        )
        return WeightSpec.of_matrix(name, matrix, sources, is_gated=is_gated, norm=norm)

    def _matrix(
        self, name: str, module: str, out_features: int, in_features: int
    ) -> Iterator[WeightSpec]:
        return self._joined(name, self._split([module], "weight", [out_features], in_features))

    def _table(self, name: str, module: str, out_features: int, in_features: int) -> WeightSpec:
        """An embedding loses most at 4 bits, and of an untied one a step reads only a few rows."""
        tensor = Tensor(name=f"{module}.weight", shape=(out_features, in_features))
        storage = self._storage(tensor)
        if storage.column_order or self.scheme != PLAIN:
            return self._stored(name, [tensor], EIGHT_BITS)
        return self._stored(name, [self._tensor(tensor.name, *tensor.shape)], storage)

    def _norm_source(self, module: str, width: int) -> Source:
        tensor = Tensor(name=f"{module}.weight", shape=(width,))
        offset = self.names.norm_offset
        return Offset(source=tensor, amount=offset) if offset else tensor

    def _norm(self, name: str, module: str, width: int) -> WeightSpec:
        return vector(name, [self._norm_source(module, width)], width)
