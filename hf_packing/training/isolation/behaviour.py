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
    #: It gives the same outputs on a tree of prefixes.
    shares_prefixes: bool = False
    #: In a batch that is padded on the left, it counts positions from the row's start and not from the example's.
    counts_left_padding: bool = False
    #: Its head gives the same loss if it is handed only the positions that are trained.
    skips_untrained: bool = False


@dataclass
class Options:
    """What the user, or a prepared trainer, has asked of one model."""

    #: None shares where that pays and is exact.
    share_prefixes: bool | None = None
    #: Whether a padded batch's padding is left out even if nothing in it is shared.
    skip_padding: bool = False
    #: Whether the trainer's loss is the sum of TRL's log-probabilities, so that loss weights can scale those.
    sums_log_probs: bool = False
    #: Whether padded batches may share too. A collator, which prepares a model unasked, leaves them as they are.
    shares_padded: bool = False
