"""``TrainerAdapter``: all that is done to one trainer, on that instance."""

import inspect
import logging
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.trainer import (
    BEGIN_TRAINING,
    SAVE_ON_EVERY_RANK,
    Override,
    averages_batches,
    forget_evaluation,
    is_users,
    skips_compute_loss,
)
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting, setting_all
from hf_packing.core.errors import DataError, IsolationError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, may_show_boundaries
from hf_packing.training.batches.loss import LOSS_ITEMS, STEP_ITEMS, WEIGHT_BITS, exact_weights
from hf_packing.training.batches.marks import marked
from hf_packing.training.feeds.collate import USE_OURS, IdleBatch
from hf_packing.training.isolation.model_parts import is_classifier
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.isolation.patching.losses import LOSS_ONLY
from hf_packing.training.steps.losses import Reduction
from hf_packing.training.steps.passes import zero_gradients
from hf_packing.training.steps.step import Steps
from hf_packing.training.steps.weights import weigh_step
from hf_packing.training.trainers.check import SelfCheck
from hf_packing.training.trainers.evaluation import evaluation_loop
from hf_packing.training.trainers.loading import DataLoading
from hf_packing.training.trainers.models import Models
from hf_packing.training.trainers.run import Run
from hf_packing.training.trainers.summary import summary

logger = logging.getLogger(__name__)


class TrainerAdapter:
    """Making one prepares the trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.is_sft = any(base.__name__ == "SFTTrainer" for base in type(trainer).__mro__)
        self.models = Models(trainer)
        self.steps = Steps(trainer, self._say)
        #: None for a trainer that only its data has prepared, which says nothing.
        self.said: list[str] | None = None
        #: The modes, as ``model.training``, for which the self-check holds. Each training run repeats it.
        self.checked_modes: set[bool] = set()
        self.loss_is_mean = False
        #: By the id of each batch of this step, its items over those of the mean batch; and that of the current one.
        self.shares: dict[int, float] = {}
        self.share = 1.0
        self.is_from_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
        self.loading = DataLoading(trainer, self.models.prepare, takes_over=self.is_sft or not self.is_from_trl)
        self.run = Run(trainer)
        wrappers: dict[str, Any] = {
            BEGIN_TRAINING: self._begin,
            "get_batch_samples": self._get_step,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
            "evaluation_loop": self._evaluate,
            **self.run.wrappers,
            SAVE_ON_EVERY_RANK: self.run.save,
            "log": self._log,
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
        self.models.unprepare()
        self.loading.undo()
        self.trainer.pop_callback(self.run)
        del self.trainer.hf_packing_adapter

    def describe(self) -> None:
        """Say what will be done, and from now on why a step keeps its batches."""
        self.said = []
        self._say(summary(self.trainer, self.steps, self.models))

    def _say(self, line: str) -> None:
        if self.said is None or any(earlier.startswith(line) for earlier in self.said):
            return
        self.said.append(line)
        if self.trainer.args.process_index == 0:
            logger.warning("hf_packing: %s.", line)

    def _begin(self, begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.checked_modes.discard(True)
        self.restore()
        forget_evaluation(self.trainer)
        self.steps.tokens.clear()
        if self.trainer.model_init is not None:  # a loader of the subclass's own has not shown us the new model
            self.models.prepare(self.loading.training_rows.has_packs)
        return self.run.begin(begin, *arguments, **keywords)

    def _get_step(self, get_batches: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        (batches, step_items), rows, self.shares = get_batches(*arguments, **keywords), self.loading.training_rows, {}
        self.steps.facts.pack_length = rows.made_with.get("max_length") if rows.has_packs else None
        self.steps.begin(batches)
        if not batches or not isinstance(batches[0], Mapping) or not self.loading.takes_over:
            return batches, step_items
        has_boundaries = (
            SEGMENT_IDS in batches[0] or may_show_boundaries(batches[0]) or is_classifier(self.trainer.model)
        )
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
        run, policy = partial(step, model, inputs, *more, **keywords), installation_of(self.trainer.model)
        with (
            self.models.saving(True in self.checked_modes),
            setting(self, share=self.shares.get(id(inputs), 1.0)),
            self.run.gathering(),
            setting_all([(policy.calls.triage, {"tokens": self.steps.tokens})] if policy and policy.calls else []),
        ):
            if self.steps.takes(inputs):
                return self.steps.training_step(run, isinstance(inputs, IdleBatch), self.models.installations)
            if not isinstance(inputs, IdleBatch):
                return run()
            with zero_gradients(model):
                return torch.zeros_like(run())

    def _log(self, log: Callable[..., None], logs: dict[str, float], *more: Any, **keywords: Any) -> None:
        if "loss" in logs and "learning_rate" in logs:  # which every rank logs, at the end of a step
            logs["tokens_saved"] = self.steps.tokens_saved()
        self.run.log(log, logs, *more, **keywords)

    def _evaluate(self, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self.models.saving(False in self.checked_modes):
            return evaluation_loop(self.trainer, loop, *arguments, **keywords)

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Batch, *more: Any, **keywords: Any) -> Any:
        for installation in self.models.installations:
            installation.restore()
        if not isinstance(inputs, Mapping):
            return compute(model, inputs, *more, **keywords)
        if SEGMENT_IDS in inputs and (LOSS_ITEMS in inputs or c.ATTENTION_MASK not in inputs):  # as in evaluation
            inputs = self._complete(dict(inputs))
        is_checked, step_items = self.trainer.model.training in self.checked_modes, keywords.get(STEP_ITEMS)
        difference = None if is_checked else self._check(compute, model, inputs, step_items)
        # The trainer gives each batch the same weight, though they hold different numbers of items.
        share = self.share if self.loss_is_mean and averages_batches(self.trainer, step_items) else 1.0
        if self.steps.is_collecting:
            loss, share = self.steps.collect(partial(self._loss, compute), model, inputs, step_items, share), 1.0
        else:
            loss = self._loss(compute, model, inputs, *more, **keywords)
        if difference is not None:  # only now, since a loss that fails anyway has its own error
            warnings.warn(f"hf_packing has switched its savings off for this trainer: {difference}", stacklevel=2)
        if share != 1:
            return (loss[0] * share, *loss[1:]) if isinstance(loss, tuple) else loss * share
        return loss

    def _loss(self, compute: Callable[..., Any], model: Any, inputs: Batch, *more: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        if WEIGHT_BITS in inputs and c.LOSS_WEIGHTS in inputs:  # DeepSpeed has rounded them
            inputs = {**inputs, c.LOSS_WEIGHTS: exact_weights(inputs)}
        if not isinstance(trainer.model, PreTrainedModel) and not hasattr(trainer.model, "peft_config"):
            optional = (WEIGHT_BITS, *((SEGMENT_IDS, c.POSITION_IDS, "use_cache") if SEGMENT_IDS in inputs else ()))
            inputs = {name: inputs[name] for name in inputs if name not in optional or self._model_takes(name)}
        # Only `Trainer`'s own loss is known not to look at the logits. TRL's ask for what they need by themselves.
        elif (
            self.models.may_save
            and getattr(compute, "__func__", None) is Trainer.compute_loss
            and installation_of(model)
        ):
            reads_logits = keywords.get("return_outputs") or any(more[:1])
            if not (reads_logits or trainer.label_smoother or trainer.compute_loss_func):
                inputs = {**inputs, LOSS_ONLY: True}
        with self.models.saving(True):
            return compute(model, inputs, *more, **keywords)

    def _check(self, compute: Callable[..., Any], model: Any, batch: Batch, step_items: Any) -> str | None:
        trainer = self.trainer
        check = SelfCheck(trainer, self.models.installations, partial(self._loss, compute), model, batch, step_items)
        difference = check.difference_from_plain()
        if difference is not None:
            self.models.may_save, self.steps.failure = False, "its check of itself has failed"
            check.refuse_if_packs_differ()
        if trainer.model.training and self.shares:
            check.refuse_unused_weights(c.LOSS_WEIGHTS in self.loading.training_rows.columns, self.is_sft)
            is_stock = not is_users(compute) and trainer.compute_loss_func is None
            may_weigh = averages_batches(trainer, step_items) or (is_stock and not self.is_sft)
            has_several_batches = trainer.args.gradient_accumulation_steps * trainer.args.world_size > 1
            self.loss_is_mean = has_several_batches and may_weigh and check.is_mean_over_batch()
            if self.loss_is_mean and is_stock:  # the model may take the step's items, but it ignores them
                trainer.model_accepts_loss_kwargs = False
        if self.steps.is_collecting:
            self.steps.facts.takes_trees = check.takes_trees
            self.steps.facts.reduction = Reduction(True, True) if self.is_from_trl else check.reduction()
        self.checked_modes |= {False, trainer.model.training}
        return difference

    def _check_own_step(self, model: Any, batch: Batch, step_items: Any) -> None:
        """For a ``training_step`` that computes the loss itself, and so never comes to ``compute_loss``."""
        step = type(self.trainer).training_step
        if is_users(step) and skips_compute_loss(self.trainer):
            self.checked_modes.add(True)
            check = SelfCheck(
                self.trainer, self.models.installations, partial(step, self.trainer), model, batch, step_items
            )
            check.refuse_if_packs_differ()
            check.refuse_unused_weights(c.LOSS_WEIGHTS in self.loading.training_rows.columns, self.is_sft)
