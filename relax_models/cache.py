"""Which part of the cache each layer has.

The public functions take one block table, whose blocks hold every layer. That cannot free a sliding
layer's old blocks while a full layer keeps its own. So where windows differ, the engine gives each
*group* of like layers a table of its own. All groups fill the same number of slabs, and so draw
blocks of one size from one pool.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from relax_models.spec import ModelSpec

MAX_GROUPS = 12  # each costs the engine a table for every sequence


class Place(NamedTuple):
    group: int
    layer: int  # within the group, as the kernels count


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """For a cache tensor of `[num_slabs, blocks, slab_elements]`."""

    num_slabs: int
    slab_elements: int
    windows: tuple[int | None, ...]  # of each group, widest first
    places: dict[int, Place]  # of each attention layer


@dataclass(frozen=True, kw_only=True)
class _Kind:
    """The layers with one window and one shape of keys."""

    window: int | None
    layers: list[int]
    layers_per_slab: int

    @property
    def num_slabs(self) -> int:
        return math.ceil(len(self.layers) / self.layers_per_slab)


def plan_one_table(spec: ModelSpec, block_size: int) -> CachePlan:
    kinds, slab_elements = _kinds(spec, block_size)
    places = {}
    num_slabs = 0
    for kind in kinds:
        for index, layer in enumerate(kind.layers, num_slabs * kind.layers_per_slab):
            places[layer] = Place(group=0, layer=index)
        num_slabs += kind.num_slabs
    return CachePlan(
        num_slabs=num_slabs,
        slab_elements=slab_elements,
        windows=(spec.sliding_window,),
        places=_with_shared_layers(spec, places),
    )


def plan_groups(spec: ModelSpec, block_size: int) -> CachePlan:
    """With a single window, this is `plan_one_table`."""
    kinds, slab_elements = _kinds(spec, block_size)
    if len({kind.window for kind in kinds}) == 1:
        return plan_one_table(spec, block_size)
    num_slabs = _choose_num_slabs(kinds)
    places = {}
    windows: list[int | None] = []
    for kind in kinds:
        capacity = num_slabs * kind.layers_per_slab
        for number, layer in enumerate(kind.layers):
            places[layer] = Place(group=len(windows) + number // capacity, layer=number % capacity)
        windows += [kind.window] * math.ceil(len(kind.layers) / capacity)
    return CachePlan(
        num_slabs=num_slabs,
        slab_elements=slab_elements,
        windows=tuple(windows),
        places=_with_shared_layers(spec, places),
    )


def _kinds(spec: ModelSpec, block_size: int) -> tuple[list[_Kind], int]:
    """Those with the widest window come first. Also gives the elements in a slab's block."""
    layers: dict[tuple[int | None, int, int], list[int]] = {}
    for index, mixer in spec.attention_layers.items():
        if mixer.kv_from is None:
            layers.setdefault((mixer.window, mixer.num_kv_heads, mixer.head_dim), []).append(index)
    widest = max(kv_heads * head_dim for _, kv_heads, head_dim in layers)
    kinds = [
        _Kind(window=window, layers=members, layers_per_slab=widest // (kv_heads * head_dim))
        for (window, kv_heads, head_dim), members in layers.items()
    ]
    kinds.sort(key=lambda kind: -(kind.window or math.inf))
    return kinds, 2 * block_size * widest


def _choose_num_slabs(kinds: list[_Kind]) -> int:
    """A kind's last group can have slabs to spare. Those of the widest window cost the most."""

    def cost(num_slabs: int) -> tuple[int, ...]:
        num_groups = sum(math.ceil(kind.num_slabs / num_slabs) for kind in kinds)
        spare = [-kind.num_slabs % num_slabs for kind in kinds]
        return max(num_groups, MAX_GROUPS), spare[0], sum(spare), num_groups

    return min(range(1, max(kind.num_slabs for kind in kinds) + 1), key=cost)


def _with_shared_layers(spec: ModelSpec, places: dict[int, Place]) -> dict[int, Place]:
    return {
        index: places[index if mixer.kv_from is None else mixer.kv_from]
        for index, mixer in spec.attention_layers.items()
    }
