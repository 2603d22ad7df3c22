"""Replacing the methods of one ``Trainer``, and its private names that we use. ``tests/compat`` pins them."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from hf_packing.core.attributes import setting

#: The first is given the loader and the checkpoint to resume from. Every rank calls the second with the folder of a
#: checkpoint, before that counts as written.
BEGIN_TRAINING = "_prepare_for_training"
SAVE_ON_EVERY_RANK = "_save_rng_state"
#: Those that compute a loss. In any of them, a user's code may treat a batch as a whole.
LOSS_METHODS = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
#: The columns that the trainer does not remove.
KEPT_COLUMNS = "_signature_columns"


class Loading(NamedTuple):
    """What ``Trainer`` wants a loader for."""

    dataset: Any
    batch_size: int
    #: From a dataset to its sampler, or to None for its own order.
    make_sampler: Callable[[Any], Any] | None
    is_training: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Loading":
        """From the arguments of ``_get_dataloader``."""
        is_training = bool(arguments.get("is_training"))
        return cls(arguments["dataset"], arguments["batch_size"], arguments.get("sampler_fn"), is_training)


class Override:
    """Takes the place of one trainer's method. ``wrapper`` is given the method as it was, and then its arguments."""

    def __init__(self, trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.trainer, self.name = trainer, name
        self.wrapper: Callable[..., Any] | None = wrapper
        self.previous = vars(trainer).get(name)
        setattr(trainer, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        method = self.previous or getattr(type(self.trainer), self.name).__get__(self.trainer)
        return method(*arguments, **keywords) if self.wrapper is None else self.wrapper(method, *arguments, **keywords)

    def in_front(self) -> "Override":
        """This, or a new one if the user has replaced or wrapped it."""
        if vars(self.trainer).get(self.name) is self or self.wrapper is None:
            return self
        wrapper, self.wrapper = self.wrapper, None
        return Override(self.trainer, self.name, wrapper)

    def remove(self) -> None:
        """If the user has wrapped it since, it stays, and passes every call on."""
        self.wrapper = None
        if vars(self.trainer).get(self.name) is self:
            delattr(self.trainer, self.name)
            vars(self.trainer).update({self.name: self.previous} if self.previous else {})


def kept_columns(trainer: Any) -> list[str]:
    """It leaves no choice cached, since a subclass may still be setting itself up."""
    cached = trainer._signature_columns
    trainer._set_signature_columns_if_needed()
    columns, trainer._signature_columns = trainer._signature_columns, cached
    return list(columns)


def forget_evaluation(trainer: Any) -> None:
    """accelerate takes a model that it has prepared for ``evaluate`` as ready, so each rank would train its own."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.get_tp_size() > 1
    if trainer.args.world_size > 1 and not is_sharded and trainer.model_wrapped is trainer.model:
        vars(trainer.model).pop("_is_accelerate_prepared", None)


def collator_with_columns_removed(trainer: Any, wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """An attribute by which ``wrap`` goes around the collator of a dataset whose columns the trainer cannot see."""
    theirs = trainer._get_collator_with_removed_columns
    return {"_get_collator_with_removed_columns": lambda *arguments, **keywords: wrap(theirs(*arguments, **keywords))}


def shifts_labels(trainer: Any) -> bool:
    return bool(trainer._loss_shifts_labels)


def averages_batches(trainer: Any, step_items: object) -> bool:
    """Whether ``training_step`` divides each batch's loss by the number of batches in the step."""
    if trainer.loss_is_scaled_for_ga is not None:
        return not trainer.loss_is_scaled_for_ga
    return not (trainer.model_accepts_loss_kwargs and step_items is not None) and trainer.compute_loss_func is None


def is_users(method: object) -> bool:
    return not str(getattr(method, "__module__", "")).startswith(("transformers.", "trl."))


def skips_compute_loss(trainer: Any) -> bool:
    """Whether its ``training_step`` computes the loss by itself."""
    return {"compute_loss", "training_step"}.isdisjoint(inspect.unwrap(type(trainer).training_step).__code__.co_names)


def trl_base(trainer: Any, name: str) -> type | None:
    """TRL's trainer of that name, if this derives from it."""
    bases = reversed(type(trainer).__mro__)
    return next((base for base in bases if base.__name__ == name and base.__module__.startswith("trl.")), None)


def trl_has_fused_head() -> bool:
    """Before that, its trainers read whole logits."""
    return hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")


def has_own_method(trainer: Any, known: type, name: str) -> bool:
    """Whether a subclass, an assignment or another library has replaced that of the ``known`` class."""
    theirs = getattr(known, name, None)
    return theirs is not None and (
        _is_assigned(trainer, name) or getattr(type(trainer), name) is not theirs or is_users(theirs)
    )


def has_users_loss(trainer: Any) -> bool:
    names = [name for name in LOSS_METHODS if hasattr(type(trainer), name)]
    is_own = any(_is_assigned(trainer, name) or is_users(getattr(type(trainer), name)) for name in names)
    return is_own or trainer.compute_loss_func is not None


def _is_assigned(trainer: Any, name: str) -> bool:
    on_instance = vars(trainer).get(name)
    while isinstance(on_instance, Override):
        on_instance = on_instance.previous
    return on_instance is not None


def is_compiled(trainer: Any) -> bool:
    is_wrapped = any(hasattr(each, "_orig_mod") for each in (trainer.model, trainer.model_wrapped))
    return bool(trainer.args.torch_compile or is_wrapped or trainer.model._compiled_call_impl)


def on_device(trainer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    return dict(trainer._prepare_input(batch))


def without_metrics(trainer: Any) -> AbstractContextManager[None]:
    """What a TRL trainer's loss adds to its logs is dropped."""
    metrics: object = defaultdict(lambda: defaultdict(list))
    return setting(trainer, _metrics=metrics, _total_train_tokens=0)


@contextmanager
def syncing_gradients(trainer: Any, model: Any, is_last: bool, accumulates: bool) -> Iterator[None]:
    """Around a pass, as ``Trainer`` is around a batch.

    A sharded model that holds its gradients back holds them whole. So it does that only if the trainer ``accumulates``.
    """
    accelerator, is_by_transformers = trainer.accelerator, getattr(trainer, "is_distributed_loading_by_transformers", 0)
    is_sharded_by_them = is_by_transformers and getattr(trainer.model, "_is_fsdp_managed_module", False)
    syncs = is_last or trainer.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    syncs = syncs or ((trainer.is_fsdp_enabled or is_sharded_by_them) and not accumulates)
    before, accelerator.sync_gradients = accelerator.sync_gradients, is_last
    hold_back = trainer._defer_fsdp_gradient_reduction if is_sharded_by_them else partial(accelerator.no_sync, model)
    try:
        with nullcontext() if syncs else hold_back():
            yield
    finally:
        accelerator.sync_gradients = before
