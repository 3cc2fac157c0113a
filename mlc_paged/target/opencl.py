"""Devices with an OpenCL driver as a target.

An architecture only sets the kernels' sizes, so a library runs on any device with room for them.
"""

import logging
import math
import os
import re
from pathlib import Path

from mlc_paged.errors import UserError
from mlc_paged.target import opencl_driver
from mlc_paged.target.opencl_driver import DeviceInfo

CAN_CROSS_COMPILE = True
DEVICE_VARIABLE = "MLC_PAGED_OPENCL_DEVICE"
MIN_THREADS = 256  # in a work-group
GPU_FILES = ("kfd", "dri/render*", "nvidiactl", "dxg", "mali*", "kgsl*")  # in /dev

_ARCH = re.compile(r"gfx[0-9a-f]{3,4}|nvidia|intel|generic")
_DRIVERS = (
    "its maker's OpenCL driver: AMD's rocm-opencl-runtime, intel-opencl-icd or nvidia-opencl-icd, "
    "or pocl-opencl-icd to run on the CPU"
)

log = logging.getLogger(__name__)


def choose_device(choice: str | None) -> None:
    """For this process, and for those that it starts."""
    if choice is not None:
        os.environ[DEVICE_VARIABLE] = str(choice)


def warn_of_unused_choice(choice: str | None, device: str) -> None:
    """Or else a user whose driver is broken would name a card, and get the CPU without a word."""
    if choice is not None and device != "opencl":
        log.warning(
            "--opencl_device has no effect on a model for %s. Build it with --target opencl.",
            device,
        )


def chosen_device() -> DeviceInfo | None:
    """None if there is none at all."""
    devices = opencl_driver.devices()
    choice = os.environ.get(DEVICE_VARIABLE, "")
    for number, device in enumerate(devices):
        is_number = choice.isdecimal() and len(choice) <= 2  # a longer one is a name, such as 4090
        if int(choice) == number if is_number else choice.lower() in str(device).lower():
            return device
    if devices:
        listed = ", ".join(f"{number}: {device}" for number, device in enumerate(devices))
        raise UserError(
            f"The OpenCL device {choice} is none of this machine's, which are {listed}. "
            f"Change --opencl_device or {DEVICE_VARIABLE}."
        )
    return None


def _why_no_device() -> str:
    if opencl_driver.loader_path() is None:
        return (
            f'this machine has no OpenCL loader (pip install ".[opencl]" in the mlc-paged checkout '
            f"brings one, and the GPU also needs {_DRIVERS})"
        )
    return f"this machine has no OpenCL device (a GPU needs {_DRIVERS})"


def owns(arch: str) -> bool:
    return bool(_ARCH.fullmatch(arch))


def has_gpu_files() -> bool:
    return any(any(Path("/dev").glob(pattern)) for pattern in GPU_FILES)


def is_present() -> bool:
    """A device with smaller work-groups does not count, since no library would run on it."""
    device = chosen_device()
    return device is not None and device.max_threads >= MIN_THREADS


def suits_auto() -> bool:
    """Only a GPU counts. A machine with none is spared loading its drivers, which are large."""
    device = chosen_device() if has_gpu_files() else None
    return device is not None and device.is_gpu and is_present()


def resolve(arch: str | None) -> str:
    if arch is not None:
        return arch
    if device := chosen_device():
        return device.arch
    raise UserError(
        f"--target opencl needs a device, and {_why_no_device()}. To build for another machine, "
        "name its architecture, as in --target opencl:gfx942."
    )


def mismatch(arch: str, shared_memory_bytes: int) -> str | None:
    device = chosen_device()
    if device is None:
        return _why_no_device()
    if device.max_threads < MIN_THREADS:
        return f"it needs work-groups of {MIN_THREADS}, and {device} has {device.max_threads}"
    if shared_memory_bytes > device.local_bytes:
        return (
            f"it needs {math.ceil(shared_memory_bytes / 1024)} KiB of local memory, and {device} "
            f"has {device.local_bytes // 1024}"
        )
    return None
