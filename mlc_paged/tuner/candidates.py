"""The knobs that the tuner tries, and the libraries that hold them."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mlc_paged.artifact import digest
from mlc_paged.compiler.code_key import code_key
from mlc_paged.target import Target
from mlc_paged.tuner.spaces import SPACES, Space
from mlc_paged.tuner.spaces.base import Slot
from tir_kernels.backends import BACKENDS
from tir_kernels.formats import WeightFormat
from tir_kernels.layout import AttentionSpec
from tir_kernels.tuning import Entries, Tuning

GEMM_KINDS = ("rope_and_write", "add", "silu_gate", "add", "logits")


class LayerShape(NamedTuple):
    attention: AttentionSpec
    matrices: tuple[WeightFormat, ...]  # qkv, out, gate_up, down, and the head


@dataclass(frozen=True, kw_only=True)
class Candidate:
    slot: Slot
    arch: str
    key: str
    knobs: Any

    @property
    def entries(self) -> Entries:
        return {self.key: asdict(self.knobs)}

    def path(self, folder: Path) -> Path:
        return folder / f"{digest([repr(self), code_key()])}.so"

    def compile(self, folder: Path) -> None:
        """Its library has the functions of `relax_models.standalone` for its kind."""
        from mlc_paged.compiler.library import compile_library
        from relax_models.ops import make_ops
        from relax_models.standalone.attention import attention_module
        from relax_models.standalone.gemm import add_gemm

        slot = self.slot
        target = Target(self.arch)
        backend = BACKENDS[target.device]
        ops = make_ops(backend, backend.tuning(self.arch, self.entries), slot.spec.layout.dtype)
        if slot.matrix:
            ops.rows = space_for(self.arch).compiled_rows(slot.rows) or ops.rows
            add_gemm(ops, slot.kind, slot.matrix, spec=slot.spec)
            module = ops.builder.get()
        else:
            module = attention_module(ops, slot.spec, kinds=[slot.kind])
        unfinished = self.path(folder).with_suffix(".part.so")
        compile_library(module, target, unfinished, jobs=1)  # the other cores have candidates too
        unfinished.rename(self.path(folder))


@dataclass(frozen=True, kw_only=True)
class Variants:
    """For one shape of layer. Each list starts with the present choice."""

    shape: LayerShape
    decode: list[Candidate]
    prefill: list[Candidate]
    gemms: dict[int, list[list[Candidate]]]  # by row tile, and then in the order of the matrices

    @classmethod
    def of(
        cls,
        shape: LayerShape,
        tuning: Tuning,
        *,
        kernels: Sequence[str],
        rows: Sequence[int],
        count: int,
        seed: int,
    ) -> "Variants":
        space = space_for(tuning.arch)
        spec = shape.attention
        tiled = kernels if space.has_attention_tiles else ()
        decode = _candidates(Slot("decode", spec), tuning, count * ("decode" in tiled), seed)
        prefill = (
            _candidates(Slot("prefill", spec), tuning, count, seed) if "prefill" in tiled else []
        )
        gemms = {}
        for tile in space.row_tiles(rows) if "linear" in kernels else ():
            pairs = zip(GEMM_KINDS, shape.matrices, strict=True)
            slots = [Slot(kind, spec, matrix, tile) for kind, matrix in pairs]
            gemms[tile] = [_candidates(slot, tuning, count, seed) for slot in slots]
        return cls(shape=shape, decode=decode, prefill=prefill, gemms=gemms)

    def all(self) -> Iterator[Candidate]:
        yield from self.decode
        yield from self.prefill
        for lists in self.gemms.values():
            for candidates in lists:
                yield from candidates


def space_for(arch: str) -> Space:
    return SPACES[Target(arch).device]


def _choice(slot: Slot, tuning: Tuning) -> tuple[str, Any]:
    """The key of its entry, and the knobs that `tuning` gives."""
    tuning = replace(tuning, used={})
    space_for(tuning.arch).choose(slot, tuning)
    return tuning.used.popitem()


def _candidates(slot: Slot, tuning: Tuning, count: int, seed: int) -> list[Candidate]:
    """The present choice, and then others: half of them close to it, and half from anywhere."""
    key, present = _choice(slot, tuning)
    rng = random.Random(f"{key} {seed}")

    def works(knobs: Any) -> bool:
        with contextlib.suppress(ValueError):
            return bool(_choice(slot, replace(tuning, entries={key: asdict(knobs)})))
        return False

    def distance(knobs: Any) -> float:
        pairs = zip(vars(knobs).values(), vars(present).values(), strict=True)
        return sum(a != b for a, b in pairs) + 2 * rng.random()

    distinct = dict.fromkeys(space_for(tuning.arch).all_knobs(slot, tuning))
    others = sorted(
        (knobs for knobs in distinct if knobs != present and works(knobs)), key=distance
    )
    near, far = others[: count // 2], others[count // 2 :]
    chosen = [present, *near, *rng.sample(far, min(count - len(near), len(far)))]
    return [Candidate(slot=slot, arch=tuning.arch, key=key, knobs=knobs) for knobs in chosen]
