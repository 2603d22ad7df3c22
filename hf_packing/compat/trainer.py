"""What ``Trainer`` needs to be told about this library's collators. ``tests/compat`` pins its private names."""

from collections.abc import Mapping
from functools import cache, wraps
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Collator(Protocol):
    """A collator that takes part. With any other, ``Trainer`` behaves as before."""

    def columns_needed(self) -> list[str]:
        """Those that ``Trainer`` must not remove, though the model's ``forward`` does not name them."""

    def check_trainer(self, trainer: Any) -> None:
        """Raise if the trainer would break the batches up."""


@cache
def introduce_collators() -> None:
    """``Trainer`` tells a collator nothing, so two of its methods are wrapped to ask."""
    from transformers import Trainer

    make_loader, count_tokens = Trainer._get_dataloader, Trainer._track_num_input_tokens

    @wraps(make_loader)
    def _get_dataloader(trainer: Trainer, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(trainer.data_collator, Collator):
            trainer.data_collator.check_trainer(trainer)
            trainer._set_signature_columns_if_needed()
            needed = trainer.data_collator.columns_needed()
            trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *needed]))
        return make_loader(trainer, *arguments, **keywords)

    @wraps(count_tokens)
    def _track_num_input_tokens(trainer: Trainer, inputs: Mapping[str, Any]) -> Any:
        if isinstance(trainer.data_collator, Collator) and getattr(inputs.get("attention_mask"), "ndim", 0) != 2:
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        return count_tokens(trainer, inputs)

    Trainer._get_dataloader = _get_dataloader
    Trainer._track_num_input_tokens = _track_num_input_tokens
