"""The device's room for LoRA adapters."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlc_paged.runtime.device import Device
from mlc_paged.runtime.model import CompiledModel
from mlc_paged.runtime.queue import Queue
from mlc_paged.runtime.steps import Adapter
from mlc_paged.runtime.tensors import Tensor, view, write

NO_SLOT = -1
_ALIGNMENT = 32  # elements, so that every slot starts on a 64-byte boundary


def _slot_width(model: CompiledModel) -> int:
    elements: int = model.metadata["engine"]["lora"]["num_elements"]
    return elements + -elements % _ALIGNMENT


def slot_bytes(model: CompiledModel) -> int:
    return _slot_width(model) * np.dtype(model.metadata["dtype"]).itemsize


class AdapterSlots:
    """An adapter stays in its slot until it is the one used longest ago."""

    def __init__(self, model: CompiledModel, count: int) -> None:
        self.count = count
        self._allocate(model.device, _slot_width(model), model.metadata["dtype"])
        self._held: OrderedDict[bytes, int] = OrderedDict()  # by the adapters' keys

    def _allocate(self, device: Device, width: int, dtype: str) -> None:
        self.tensor: Tensor = device.empty([self.count, width], dtype)

    def write(self, slot: int, values: NDArray[Any]) -> None:
        write(view(self.tensor, values.shape, slot * self.tensor.shape[1]), values)

    def assign(self, adapters: Sequence[Adapter | None], queue: Queue) -> list[int]:
        """Gives the slot of each. At most `count` of them may differ."""
        wanted = {adapter.key: adapter for adapter in adapters if adapter}
        assert len(wanted) <= self.count
        for key in wanted.keys() & self._held.keys():
            self._held.move_to_end(key)
        for key, adapter in wanted.items():
            if key not in self._held:
                self._held[key] = self._put(adapter, queue)
        return [self._held[adapter.key] if adapter else NO_SLOT for adapter in adapters]

    def _put(self, adapter: Adapter, queue: Queue) -> int:
        if len(self._held) == self.count:
            self._held.popitem(last=False)
            queue.wait()  # a step in flight may still read that slot
        slot = min(set(range(self.count)).difference(self._held.values()))
        self.write(slot, adapter.values)
        return slot
