"""The collators of transformers and TRL, and which of their jobs ours can do."""

from inspect import isfunction
from typing import Any

#: What a trainer takes when it is given none.
_DEFAULT_COLLATORS = {"default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding"}
#: These only pad or join rows, so ours can do their job.
_STOCK_COLLATORS = {"DataCollatorForSeq2Seq", "DataCollatorWithFlattening", "DataCollatorForLanguageModeling"}
_STOCK_COLLATORS |= _DEFAULT_COLLATORS


def is_stock_collator(collator: object, names: set[str] = _STOCK_COLLATORS) -> bool:
    """A subclass is not, since it may do anything."""
    kind = collator if isfunction(collator) else type(collator)
    is_theirs = kind.__module__.startswith(("transformers.", "trl."))
    return is_theirs and getattr(kind, "__name__", "") in names


def is_default_collator(collator: object) -> bool:
    return is_stock_collator(collator, _DEFAULT_COLLATORS)


def makes_labels(collator: object) -> bool:
    return is_stock_collator(collator, {"DataCollatorForLanguageModeling"})


def masks_as_bert(collator: Any) -> bool:
    """For one with ``mlm``: whether it treats the chosen tokens as ours does."""
    return (collator.whole_word_mask, collator.mask_replace_prob, collator.random_replace_prob) == (False, 0.8, 0.1)


def harms_labels(collator: object, has_labels: bool) -> bool:
    """The default one cannot pad them, and transformers' own for language models puts the ids in their place."""
    is_transformers = type(collator).__module__.startswith("transformers.")
    replaces = has_labels and is_transformers and makes_labels(collator) and not getattr(collator, "mlm", False)
    return replaces or is_default_collator(collator)
