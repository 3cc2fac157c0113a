"""The machine that a library is compiled for, and whether this machine can run it.

Each kind of device is a module here. `include/mlc_paged/machine.h` repeats their rules for C++.
"""

from dataclasses import dataclass
from types import ModuleType

from mlc_paged.errors import UserError
from mlc_paged.target import cpu, cuda, opencl

# `auto` takes the first one that suits it.
_DEVICES: dict[str, ModuleType] = {"cuda": cuda, "opencl": opencl, "cpu": cpu}


def is_present(device: str) -> bool:
    return _DEVICES[device].is_present()


def gpus_for_ranks(device: str, num_ranks: int) -> list[str]:
    """One for each rank of a sharded model on this machine, or none where ranks need none."""
    return cuda.gpus_for_ranks(num_ranks) if device == "cuda" else []


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90a", "gfx942", "x86-64-v3", "aarch64", ...

    @property
    def device(self) -> str:
        """The back end's name."""
        return next((name for name, kind in _DEVICES.items() if kind.owns(self.arch)), "cpu")

    @property
    def flag(self) -> str:
        """The `--target` that builds for it."""
        names_arch = _DEVICES[self.device].CAN_CROSS_COMPILE
        return f"{self.device}:{self.arch}" if names_arch else self.device

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Resolves a `--target` value on this machine."""
        if text == "auto":
            text = next(name for name, kind in _DEVICES.items() if kind.suits_auto())
        device, has_arch, arch = text.partition(":")
        kind = _DEVICES.get(device)
        if kind is None or (has_arch and not (kind.CAN_CROSS_COMPILE and kind.owns(arch))):
            raise UserError(
                f"Unknown --target {text!r}. Use auto, {', '.join(sorted(_DEVICES))}, or a form "
                "like cuda:sm_90a or opencl:gfx942, with nothing after the chip's name. OpenCL "
                "also takes opencl:nvidia, opencl:intel and opencl:generic."
            )
        return cls(kind.resolve(arch or None))

    def mismatch(self, shared_memory_bytes: int = 0) -> str | None:
        """What this machine has instead, if it cannot run this target's code with these needs."""
        return _DEVICES[self.device].mismatch(self.arch, shared_memory_bytes)
