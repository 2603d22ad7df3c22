"""What ``Trainer`` needs to be told about this library's collators. ``tests/compat`` pins its private names."""

import warnings
from collections.abc import Mapping
from functools import cache, wraps
from typing import Any, Protocol, runtime_checkable

from hf_packing.core import columns as c
from hf_packing.core.errors import DataLossWarning


@runtime_checkable
class Collator(Protocol):
    """A collator that takes part. With any other, ``Trainer`` behaves as before."""

    def columns_needed(self) -> list[str]:
        """Those that ``Trainer`` must not remove, though the model's ``forward`` does not name them."""

    def check_trainer(self, trainer: Any) -> None:
        """Raise if the trainer would break the batches up."""

    def items_of(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """A batch with one label for each item over which the step's loss is a mean."""

    def weigh_by_items(self, batch: dict[str, Any]) -> None:
        """The items have been counted, and the batch's loss will be divided by their number."""


@cache
def introduce_collators() -> None:
    """``Trainer`` tells a collator nothing, so three of its methods are wrapped to ask."""
    from transformers import Trainer

    make_loader, count_tokens = Trainer._get_dataloader, Trainer._track_num_input_tokens
    count_items = Trainer._get_num_items_in_batch

    @wraps(make_loader)
    def _get_dataloader(trainer: Trainer, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(trainer.data_collator, Collator):
            trainer.data_collator.check_trainer(trainer)
            trainer._set_signature_columns_if_needed()
            needed = trainer.data_collator.columns_needed()
            trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *needed]))
        else:
            _warn_of_lost_weights(trainer)
        return make_loader(trainer, *arguments, **keywords)

    @wraps(count_tokens)
    def _track_num_input_tokens(trainer: Trainer, inputs: Mapping[str, Any]) -> Any:
        if isinstance(trainer.data_collator, Collator) and getattr(inputs.get("attention_mask"), "ndim", 0) != 2:
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        return count_tokens(trainer, inputs)

    @wraps(count_items)
    def _get_num_items_in_batch(trainer: Trainer, batches: list[Any], /, *arguments: Any, **keywords: Any) -> Any:
        collator = trainer.data_collator
        if not isinstance(collator, Collator):
            return count_items(trainer, batches, *arguments, **keywords)
        count = count_items(trainer, [collator.items_of(batch) for batch in batches], *arguments, **keywords)
        for batch in batches if count is not None else ():
            collator.weigh_by_items(batch)
        return count

    Trainer._get_num_items_in_batch = _get_num_items_in_batch
    Trainer._get_dataloader = _get_dataloader
    Trainer._track_num_input_tokens = _track_num_input_tokens


def _warn_of_lost_weights(trainer: Any) -> None:
    if c.LOSS_WEIGHTS not in (getattr(trainer.train_dataset, "column_names", None) or ()):
        return
    trainer._set_signature_columns_if_needed()
    if trainer.args.remove_unused_columns and c.LOSS_WEIGHTS not in trainer._signature_columns:
        message = "the trainer removes the dataset's loss_weights; pass data_collator=hp.PackedCollator(model)"
        warnings.warn(message, DataLossWarning, stacklevel=2)
