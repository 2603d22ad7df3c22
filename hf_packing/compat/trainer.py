"""How ``Trainer`` is told what this library's collators need. ``tests/training`` pins its private names."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from inspect import signature
from itertools import islice
from typing import Any, NamedTuple

from hf_packing.core import columns as c
from hf_packing.core.errors import DataLossWarning, SetupError

_ROWS_SEARCHED_FOR_IMAGES = 200
_OVERRIDES = "_hf_packing_overrides"
_CALLBACK = "_hf_packing_callback"
_MAKE_LOADER = "_hf_packing_loader"
#: The private methods of ``Trainer`` that ``override`` is used on. The first is given the loader and the checkpoint
#: to resume from. Every rank calls the second with the folder of a checkpoint, before that counts as written.
BEGIN_TRAINING = "_prepare_for_training"
SAVE_ON_EVERY_RANK = "_save_rng_state"


class Loading(NamedTuple):
    """What ``Trainer`` wants a loader for."""

    dataset: Any
    batch_size: int
    #: From a dataset to its sampler, or to None for its own order.
    make_sampler: Callable[[Any], Any] | None
    is_training: bool
    #: Those that the collator is to be given. None stands for all.
    columns: list[str] | None


#: From a trainer and its request to a loader, or to None for the trainer's own.
MakeLoader = Callable[[Any, Loading], Any]


class TrainerHooks:
    """What a collator's ``_hooks()`` returns. With a collator that has none, ``Trainer`` behaves as before."""

    def __init__(self, columns: Sequence[str]) -> None:
        #: Those that ``Trainer`` must not remove, though the model's ``forward`` does not name them.
        self.columns = columns

    def before_loading(self, trainer: Any, is_training: bool) -> None:
        """Raise if the trainer would break the batches up."""

    def loader(self, trainer: Any, loading: Loading) -> Any:
        """One in place of the trainer's own, where that would lose examples."""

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


def override(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For this trainer alone. ``wrapper`` is given the method as it was, and then the method's arguments."""
    _set(trainer, name, partial(wrapper, getattr(trainer, name)))


def load_with(trainer: Any, make_loader: MakeLoader) -> None:
    _set(trainer, _MAKE_LOADER, make_loader)


def is_overridden(trainer: Any, name: str) -> bool:
    return any(name == each[0] for each in vars(trainer).get(_OVERRIDES, ()))


def add_callback(trainer: Any, callback: object) -> None:
    _set(trainer, _CALLBACK, callback)
    trainer.add_callback(callback)


def undo_overrides(trainer: Any) -> None:
    """Undoes ``override``, ``load_with`` and ``add_callback``."""
    if _CALLBACK in vars(trainer):
        trainer.pop_callback(vars(trainer)[_CALLBACK])
    for name, ours, before in reversed(vars(trainer).pop(_OVERRIDES, [])):
        if vars(trainer).get(name) is ours:  # else the user has wrapped it since
            del vars(trainer)[name]
            vars(trainer).update(before)


def _set(trainer: Any, name: str, value: object) -> None:
    before = {name: vars(trainer)[name]} if name in vars(trainer) else {}
    vars(trainer).setdefault(_OVERRIDES, []).append((name, value, before))
    setattr(trainer, name, value)


def shifts_labels(trainer: Any) -> bool:
    return bool(trainer._loss_shifts_labels)


def _loading(trainer: Any, given: Mapping[str, Any]) -> Loading:
    trainer._set_signature_columns_if_needed()
    columns = trainer._signature_columns if trainer.args.remove_unused_columns else None
    is_training = bool(given.get("is_training"))
    return Loading(given["dataset"], given["batch_size"], given.get("sampler_fn"), is_training, columns)


@cache
def introduce_collators() -> None:
    """``Trainer`` tells a collator nothing, so three of its methods are wrapped to ask."""
    from transformers import Trainer

    make_loader, count_tokens = Trainer._get_dataloader, Trainer._track_num_input_tokens
    count_items = Trainer._get_num_items_in_batch

    @wraps(make_loader)
    def _get_dataloader(trainer: Trainer, /, *arguments: Any, **keywords: Any) -> Any:
        hooks, given = hooks_of(trainer), signature(make_loader).bind(trainer, *arguments, **keywords).arguments
        if hooks is None:
            _warn_of_lost_weights(trainer)
            _refuse_lost_images(trainer, given["dataset"])
        else:
            hooks.before_loading(trainer, bool(keywords.get("is_training")))
            trainer._set_signature_columns_if_needed()
            trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, *hooks.columns]))
        make_ours = vars(trainer).get(_MAKE_LOADER) or (hooks and hooks.loader)
        loader = make_ours(trainer, _loading(trainer, given)) if make_ours else None
        return make_loader(trainer, *arguments, **keywords) if loader is None else loader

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


def introduce_collators_if_imported() -> None:
    """So that a trainer without a collator of ours refuses rows with images."""
    if "transformers.trainer" in sys.modules:
        introduce_collators()


def _refuse_lost_images(trainer: Any, dataset: Any) -> None:
    """A model trains on an image's tokens without its pixels, and raises nothing."""
    if c.IMAGES not in (getattr(dataset, "column_names", None) or ()) or not trainer.args.remove_unused_columns:
        return
    rows = islice(dataset.select_columns(c.IMAGES).with_format(None), _ROWS_SEARCHED_FOR_IMAGES)
    if any(any(row[c.IMAGES] or ()) for row in rows):
        raise SetupError(
            "the trainer would remove the rows' images: pass data_collator=hp.PackedCollator(model, processor)"
        )


def _warn_of_lost_weights(trainer: Any) -> None:
    if c.LOSS_WEIGHTS not in (getattr(trainer.train_dataset, "column_names", None) or ()):
        return
    trainer._set_signature_columns_if_needed()
    if trainer.args.remove_unused_columns and c.LOSS_WEIGHTS not in trainer._signature_columns:
        message = "the trainer removes the dataset's loss_weights; pass data_collator=hp.PackedCollator(model)"
        warnings.warn(message, DataLossWarning, stacklevel=2)
