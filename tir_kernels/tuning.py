"""Kernel knobs, by architecture and shape."""

from dataclasses import dataclass

PANEL = 16
"""CPU weights are packed `[N / PANEL, K, PANEL]`, whatever the host's vector width."""


@dataclass(frozen=True)
class Splitting:
    """How the planner divides decode attention's keys."""

    num_tasks: int  # (split, KV head) pairs that keep the whole machine busy
    min_keys: int  # a context this short takes one pass


@dataclass(frozen=True)
class CpuTuning:
    splitting: Splitting
    tile_width: int  # float32 columns of a register tile: two or four vectors
    tile_rows: int  # its rows: as many as the other registers hold


@dataclass(frozen=True)
class Tile:
    """The shape of a CUDA attention block."""

    warps: int
    keys: int  # per pipeline stage
    stages: int


@dataclass(frozen=True)
class CudaTuning:
    splitting: Splitting
    decode: Tile
    prefill: Tile


_CPU_TILES = {"x86-64-v2": (16, 2), "x86-64-v3": (16, 6), "x86-64-v4": (32, 12), "aarch64": (16, 5)}

# Multiprocessors of the usual card, and KiB of shared memory in each.
_GPUS = {"sm_80": (108, 164), "sm_90": (132, 228), "sm_100": (148, 228), "sm_103": (148, 228)}
_OTHER_GPU = (84, 100)


def cpu_tuning(arch: str) -> CpuTuning:
    return CpuTuning(Splitting(num_tasks=128, min_keys=256), *_CPU_TILES[arch])


def cuda_tuning(arch: str, head_dim: int) -> CudaTuning:
    multiprocessors, shared_kib = _GPUS.get(arch.rstrip("af"), _OTHER_GPU)
    keys = 64 if head_dim <= 128 else 32
    stage_kib = 2 * keys * (head_dim + 8) * 2 / 1024
    # Two blocks share a multiprocessor, so that one's loads cover the other's start and end.
    stages = max(2, min(4, int((shared_kib / 2 - 2) // stage_kib)))
    return CudaTuning(
        Splitting(num_tasks=2 * multiprocessors, min_keys=128),
        decode=Tile(warps=4, keys=keys, stages=stages),
        prefill=Tile(warps=4, keys=32, stages=2),
    )
