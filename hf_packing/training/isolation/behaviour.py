"""What running a model has shown about it."""

from dataclasses import dataclass
from enum import StrEnum


class Method(StrEnum):
    """How a prepared model keeps examples apart, fastest first."""

    #: The packs stay flat. Only attention and the mixers take each example by itself.
    LAYERS = "layers"
    #: The backbone runs on one padded row for each example, in a few groups of like length.
    PADDED = "padded"
    #: For models that padding disturbs: only examples of the same length run together.
    UNPADDED = "unpadded"


@dataclass(frozen=True)
class Behaviour:
    """The result of a probe, or a line of the table of models."""

    method: Method
    causal: bool
    #: Positions count from the padding token's id, as RoBERTa's do.
    counts_from_padding: bool = False
    #: What is enough if the model is not prepared: "positions", "mask", or nothing.
    unprepared: str | None = None
