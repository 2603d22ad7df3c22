"""What running a model has shown about it, and what it has been asked to do."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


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
    #: It keeps examples apart by their positions, even if it is not prepared.
    finds_examples: bool = False
    #: It gives the same outputs on a tree of prefixes.
    shares_prefixes: bool = False
    #: In a batch that is padded on the left, it counts positions from the row's start and not from the example's.
    counts_left_padding: bool = False
    #: Its head gives the same loss if it is handed only the positions that are trained.
    skips_untrained: bool = False


class Sharing(Enum):
    """Where a prefix that examples have in common is computed once."""

    NEVER = auto()
    #: Padded batches stay as they are. Both this and the next share only where it pays.
    IN_PACKS = auto()
    IN_ANY_BATCH = auto()
    ALWAYS = auto()


@dataclass
class Options:
    """What a prepared model may leave out."""

    sharing: Sharing = Sharing.IN_PACKS
    #: Padding is not computed, nor is TRL's output layer at positions that are not trained.
    skips_unused: bool = False
    #: No loss reads the padding on the left of a row, even where a call has no labels to show that.
    rows_begin_with_prompts: bool = False
    #: The loss is not known, so a gradient at padding that was left out is looked for, and refused.
    guards_padding: bool = False
    #: A tree of prefixes is used even where its gathering costs more than it saves.
    saves_at_any_cost: bool = False
    #: For a comparison: the model runs every batch as if it were not prepared, except that it applies loss weights.
    is_bypassed: bool = False
