"""How ``Trainer`` is told what this library's collators need. ``tests/training`` pins its private names."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from typing import Any

from hf_packing.core import columns as c
from hf_packing.core.errors import DataLossWarning


class TrainerHooks:
    """What a collator's ``_hooks()`` returns. With a collator that has none, ``Trainer`` behaves as before."""

    def __init__(self, columns: Sequence[str]) -> None:
        #: Those that ``Trainer`` must not remove, though the model's ``forward`` does not name them.
        self.columns = columns

    def before_loading(self, trainer: Any, is_training: bool) -> None:
        """Raise if the trainer would break the batches up."""

    def with_real_tokens(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The batch with an ``attention_mask`` whose sum is its number of tokens, or with none."""
        return batch

    def items_of(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """A batch with one label for each item over which the step's loss is a mean."""
        return batch

    def weigh_by_items(self, batch: dict[str, Any]) -> None:
        """The items have been counted, and the batch's loss will be divided by their number."""


def hooks_of(trainer: Any) -> TrainerHooks | None:
    make = getattr(trainer.data_collator, "_hooks", None)
    hooks = make() if callable(make) else None
    return hooks if isinstance(hooks, TrainerHooks) else None


@cache
def introduce_collators() -> None:
    """``Trainer`` tells a collator nothing, so three of its methods are wrapped to ask."""
    from transformers import Trainer

    make_loader, count_tokens = Trainer._get_dataloader, Trainer._track_num_input_tokens
    count_items = Trainer._get_num_items_in_batch

    @wraps(make_loader)
    def _get_dataloader(trainer: Trainer, /, *arguments: Any, **keywords: Any) -> Any:
        hooks = hooks_of(trainer)
        if hooks is None:
            _warn_of_lost_weights(trainer)
        else:
            hooks.before_loading(trainer, bool(keywords.get("is_training")))
            trainer._set_signature_columns_if_needed()
            trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *hooks.columns]))
        return make_loader(trainer, *arguments, **keywords)

    @wraps(count_tokens)
    def _track_num_input_tokens(trainer: Trainer, inputs: Mapping[str, Any]) -> Any:
        hooks = hooks_of(trainer) if trainer.args.include_num_input_tokens_seen == "non_padding" else None
        return count_tokens(trainer, inputs if hooks is None else hooks.with_real_tokens(inputs))

    @wraps(count_items)
    def _get_num_items_in_batch(trainer: Trainer, batches: list[Any], /, *arguments: Any, **keywords: Any) -> Any:
        hooks = hooks_of(trainer) or TrainerHooks(())
        count = count_items(trainer, list(map(hooks.items_of, batches)), *arguments, **keywords)
        if count is not None:
            for batch in batches:
                hooks.weigh_by_items(batch)
        return count

    Trainer._get_dataloader = _get_dataloader
    Trainer._track_num_input_tokens = _track_num_input_tokens
    Trainer._get_num_items_in_batch = _get_num_items_in_batch


def _warn_of_lost_weights(trainer: Any) -> None:
    if c.LOSS_WEIGHTS not in (getattr(trainer.train_dataset, "column_names", None) or ()):
        return
    trainer._set_signature_columns_if_needed()
    if trainer.args.remove_unused_columns and c.LOSS_WEIGHTS not in trainer._signature_columns:
        message = "the trainer removes the dataset's loss_weights; pass data_collator=hp.PackedCollator(model)"
        warnings.warn(message, DataLossWarning, stacklevel=2)
