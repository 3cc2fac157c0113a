"""What a family's file defines."""

from collections.abc import Callable
from dataclasses import dataclass, field

from relax_models.families.config import Config
from relax_models.spec import ModelSpec
from relax_models.weights import TensorNames


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    read: Callable[[Config], ModelSpec]
    tensor_names: TensorNames = field(default_factory=TensorNames)
    inside: str | None = None
    """The `model_type` of the multimodal checkpoints that hold it as their text model."""
    is_tied_inside: bool = True
    """Their default of `tie_word_embeddings`."""
    implements: tuple[str, ...] = ()
    """Settings that it reads, and that are refused in any other family."""
