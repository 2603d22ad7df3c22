"""``TrainerAdapter``: all that is done to one trainer, on that instance."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.trainer import BEGIN_TRAINING, SAVE_ON_EVERY_RANK, Override, averages_batches, forget_evaluation
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting, setting_all
from hf_packing.core.errors import DataError, IsolationError, PackingError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch
from hf_packing.training.batches.loss import LOSS_ITEMS, STEP_ITEMS, WEIGHT_BITS, exact_weights
from hf_packing.training.batches.marks import marked
from hf_packing.training.feeds.collate import USE_OURS, IdleBatch
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.model_parts import is_classifier, unwrap
from hf_packing.training.isolation.patching.install import Installation, installation_of, uninstall
from hf_packing.training.isolation.patching.losses import LOSS_ONLY
from hf_packing.training.isolation.prepare import prepare_model
from hf_packing.training.trainers.check import SelfCheck
from hf_packing.training.trainers.evaluation import evaluation_loop
from hf_packing.training.trainers.loading import DataLoading
from hf_packing.training.trainers.run import Run
from hf_packing.training.trainers.step import weigh_step, zero_gradients


def is_users(method: object) -> bool:
    return not str(getattr(method, "__module__", "")).startswith(("transformers.", "trl."))


class TrainerAdapter:
    """Making one prepares the trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.is_sft = any(base.__name__ == "SFTTrainer" for base in type(trainer).__mro__)
        #: Each model that has been tried, with the reason why it cannot be prepared.
        self.models: dict[torch.nn.Module, PackingError | None] = {}
        #: The modes, as ``model.training``, for which the self-check holds. Each training run repeats it.
        self.checked_modes: set[bool] = set()
        self.may_save, self.loss_is_mean = True, False
        #: By the id of each batch of this step, its items over those of the mean batch; and that of the current one.
        self.shares: dict[int, float] = {}
        self.share = 1.0
        is_from_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
        self.loading = DataLoading(trainer, self.prepare_models, takes_over=self.is_sft or not is_from_trl)
        self.run = Run(trainer)
        wrappers: dict[str, Any] = {
            BEGIN_TRAINING: self._begin,
            "get_batch_samples": self._get_step,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
            "evaluation_loop": self._evaluate,
            **self.run.wrappers,
            SAVE_ON_EVERY_RANK: self.run.save,
            "log": self.run.log,
        }
        self.overrides = {name: Override(trainer, name, wrapper) for name, wrapper in wrappers.items()}
        trainer.add_callback(self.run)
        trainer.hf_packing_adapter = self

    def restore(self) -> None:
        """Go in front again of any method that the user has set on the trainer since."""
        self.overrides = {name: override.in_front() for name, override in self.overrides.items()}

    def remove(self) -> None:
        for override in self.overrides.values():
            override.remove()
        for model in self.models:
            uninstall(model)
        self.loading.undo()
        self.trainer.pop_callback(self.run)
        del self.trainer.hf_packing_adapter

    def prepare_models(self, is_needed: bool) -> None:
        """Where the rows can do without, a model that cannot be prepared is left as it is."""
        trainer = self.trainer
        # A loss of the user's may give the packs to any model that the trainer holds, such as a teacher.
        models = [*(vars(trainer).values() if is_needed else ()), getattr(trainer, "ref_model", None), trainer.model]
        held = {unwrap(model): model for model in models if isinstance(unwrap(model), PreTrainedModel)}
        self.models = {inner: self.models.get(inner) for inner in held}
        for inner in (inner for inner in held if self.models[inner] is None):
            try:
                prepare_model(held[inner])
            except PackingError as error:
                self.models[inner] = error
        refusal = self.models.get(unwrap(trainer.model))
        if is_needed and refusal is not None:
            raise refusal

    @property
    def installations(self) -> list[Installation]:
        return list(filter(None, map(installation_of, self.models)))

    def _savings(self, are_on: bool) -> AbstractContextManager[None]:
        """Padded batches are changed only while this trainer runs, and only where its check holds."""

        def changes(sharing: Sharing) -> dict[str, object]:
            usual = Sharing.IN_ANY_BATCH if are_on else Sharing.IN_PACKS
            chosen = sharing if sharing in (Sharing.ALWAYS, Sharing.NEVER) else usual
            return {"sharing": chosen if self.may_save else Sharing.NEVER, "skips_unused": are_on and self.may_save}

        return setting_all((each.options, changes(each.options.sharing)) for each in self.installations)

    def _begin(self, begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.checked_modes.discard(True)
        self.restore()
        forget_evaluation(self.trainer)
        if self.trainer.model_init is not None:  # a loader of the subclass's own has not shown us the new model
            self.prepare_models(self.loading.training_rows.has_packs)
        return self.run.begin(begin, *arguments, **keywords)

    def _get_step(self, get_batches: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        (batches, step_items), rows, self.shares = get_batches(*arguments, **keywords), self.loading.training_rows, {}
        if not batches or not isinstance(batches[0], Mapping) or not self.loading.takes_over:
            return batches, step_items
        has_boundaries = SEGMENT_IDS in batches[0] or c.POSITION_IDS in batches[0] or is_classifier(self.trainer.model)
        if rows.has_packs and self.run.feed is None and not has_boundaries:
            raise IsolationError(f"the trainer's own loader gives packs without their boundaries: {USE_OURS}")
        is_unlabelled = c.LABELS not in batches[0] and is_classifier(self.trainer.model)
        if rows.has_packs and is_unlabelled and not is_users(type(self.trainer).compute_loss):
            raise DataError("these packs have no classes to train on: pack them with keep_columns=['label']")
        if rows.is_ours or SEGMENT_IDS in batches[0]:
            shares, labels = weigh_step(self.trainer, batches)
            self.shares = {id(self._complete(batch)): share for batch, share in zip(batches, shares, strict=True)}
            if torch.is_tensor(step_items) and batches[0][c.LABELS].ndim == 1 and self.trainer.args.n_gpu <= 1:
                step_items = torch.full_like(step_items, labels)  # an idle batch keeps its classes, and was counted
        return batches, step_items

    def _complete(self, batch: Batch) -> Batch:
        """Trainers count tokens by the mask. With one, only a prepared model keeps the examples apart."""
        batch.pop(LOSS_ITEMS, None)
        segments, has_images = batch.get(SEGMENT_IDS), batch.get("pixel_values") is not None
        if installation_of(self.trainer.model) and c.INPUT_IDS in batch and (segments is not None or has_images):
            if segments is not None and self._model_takes(c.ATTENTION_MASK):
                batch.setdefault(c.ATTENTION_MASK, (segments > 0).long() * (not isinstance(batch, IdleBatch)))
            has_packs = segments is not None and bool((segments > 1).any())
            needs_preparing = has_packs or getattr(batch[c.INPUT_IDS], "needs_preparing", False)
            batch[c.INPUT_IDS] = marked(batch[c.INPUT_IDS], needs_preparing, has_packs, has_images)
        return batch

    def _model_takes(self, name: str) -> bool:
        """A module of the user's around the model may name its arguments."""
        parameters = inspect.signature(self.trainer.model.forward).parameters.values()
        is_prepared = isinstance(self.trainer.model, PreTrainedModel)
        return is_prepared or any(each.name == name or each.kind == each.VAR_KEYWORD for each in parameters)

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Batch, *more: Any, **keywords: Any) -> Any:
        if True not in self.checked_modes and id(inputs) in self.shares and SEGMENT_IDS in inputs:
            self._check_own_step(model, inputs, keywords.get(STEP_ITEMS, more[0] if more else None))
        with self._savings(True in self.checked_modes), setting(self, share=self.shares.get(id(inputs), 1.0)):
            if not isinstance(inputs, IdleBatch):
                return step(model, inputs, *more, **keywords)
            with zero_gradients(model):
                return torch.zeros_like(step(model, inputs, *more, **keywords))

    def _evaluate(self, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self._savings(False in self.checked_modes):
            return evaluation_loop(self.trainer, loop, *arguments, **keywords)

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Batch, *more: Any, **keywords: Any) -> Any:
        for installation in self.installations:
            installation.restore()
        if not isinstance(inputs, Mapping):
            return compute(model, inputs, *more, **keywords)
        if SEGMENT_IDS in inputs and (LOSS_ITEMS in inputs or c.ATTENTION_MASK not in inputs):  # as in evaluation
            inputs = self._complete(dict(inputs))
        if WEIGHT_BITS in inputs and c.LOSS_WEIGHTS in inputs:  # DeepSpeed has rounded them
            inputs = {**inputs, c.LOSS_WEIGHTS: exact_weights(inputs)}
        is_checked = self.trainer.model.training in self.checked_modes
        difference = None if is_checked else self._check(compute, model, inputs, keywords.get(STEP_ITEMS))
        loss = self._loss(compute, model, inputs, *more, **keywords)
        if difference is not None:  # only now, since a loss that fails anyway has its own error
            warnings.warn(f"hf_packing has switched its savings off for this trainer: {difference}", stacklevel=2)
        # The trainer gives each batch the same weight, though they hold different numbers of items.
        if self.share != 1 and self.loss_is_mean and averages_batches(self.trainer, keywords.get(STEP_ITEMS)):
            return (loss[0] * self.share, *loss[1:]) if isinstance(loss, tuple) else loss * self.share
        return loss

    def _loss(self, compute: Callable[..., Any], model: Any, inputs: Batch, *more: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        if not isinstance(trainer.model, PreTrainedModel) and not hasattr(trainer.model, "peft_config"):
            optional = (WEIGHT_BITS, *((SEGMENT_IDS, c.POSITION_IDS, "use_cache") if SEGMENT_IDS in inputs else ()))
            inputs = {name: inputs[name] for name in inputs if name not in optional or self._model_takes(name)}
        # Only `Trainer`'s own loss is known not to look at the logits. TRL's ask for what they need by themselves.
        elif self.may_save and getattr(compute, "__func__", None) is Trainer.compute_loss and installation_of(model):
            reads_logits = keywords.get("return_outputs") or any(more[:1])
            if not (reads_logits or trainer.label_smoother or trainer.compute_loss_func):
                inputs = {**inputs, LOSS_ONLY: True}
        with self._savings(are_on=True):
            return compute(model, inputs, *more, **keywords)

    def _check(self, compute: Callable[..., Any], model: Any, batch: Batch, step_items: Any) -> str | None:
        trainer = self.trainer
        check = SelfCheck(trainer, self.installations, partial(self._loss, compute), model, batch, step_items)
        difference = check.difference_from_plain()
        if difference is not None:
            self.may_save = False
            check.refuse_if_packs_differ()
        if trainer.model.training and self.shares:
            check.refuse_unused_weights(c.LOSS_WEIGHTS in self.loading.training_rows.columns, self.is_sft)
            is_stock = not is_users(compute) and trainer.compute_loss_func is None
            may_weigh = averages_batches(trainer, step_items) or (is_stock and not self.is_sft)
            has_several_batches = trainer.args.gradient_accumulation_steps * trainer.args.world_size > 1
            self.loss_is_mean = has_several_batches and may_weigh and check.is_mean_over_batch()
            if self.loss_is_mean and is_stock:  # the model may take the step's items, but it ignores them
                trainer.model_accepts_loss_kwargs = False
        self.checked_modes |= {False, trainer.model.training}
        return difference

    def _check_own_step(self, model: Any, batch: Batch, step_items: Any) -> None:
        """For a ``training_step`` that computes the loss itself, and so never comes to ``compute_loss``."""
        step = type(self.trainer).training_step
        if is_users(step) and {"compute_loss", "training_step"}.isdisjoint(inspect.unwrap(step).__code__.co_names):
            self.checked_modes.add(True)
            check = SelfCheck(self.trainer, self.installations, partial(step, self.trainer), model, batch, step_items)
            check.refuse_if_packs_differ()
            check.refuse_unused_weights(c.LOSS_WEIGHTS in self.loading.training_rows.columns, self.is_sft)
