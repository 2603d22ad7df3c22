"""A trainer's optimizer step, divided afresh.

The trainer still goes through its batches, but each is only collected, and its backward pass does nothing. That of the
last runs the whole step. So whatever the trainer does around a batch, such as generating it, stays as it is.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from hf_packing.compat.trainer import averages_batches, is_compiled
from hf_packing.core.attributes import setting
from hf_packing.core.errors import SetupError
from hf_packing.training.batches.layout import Batch
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.model_parts import has_peers
from hf_packing.training.isolation.patching.install import Installation, installation_of
from hf_packing.training.isolation.patching.triage import COMPUTED, GIVEN
from hf_packing.training.steps.division import Division, Offer, divide
from hf_packing.training.steps.losses import Loss, loss_of
from hf_packing.training.steps.offers import Collected, Facts, Offering
from hf_packing.training.steps.passes import Passes
from hf_packing.training.steps.units import Indivisible, Unit

_OTHER_GRADIENTS = "on other batches its loss had other gradients"


def ranks_of(trainer: Trainer, together: int | None = None) -> Ranks:
    """Ranks that cannot talk through ``torch.distributed``, as on XLA, are each alone."""
    arguments = trainer.args
    return (
        Ranks(arguments.process_index, arguments.world_size, together or trainer.get_tp_size())
        if has_peers()
        else Ranks()
    )


def keeps_batches(reason: str, max_tokens: int | None) -> str:
    unused = "" if max_tokens is None else f", so max_tokens={max_tokens} does not apply"
    return f"the trainer's batches are kept{unused}: {reason}"


class Steps:
    """For one trainer. ``on_keeping`` is given a line for each step that cannot be divided."""

    def __init__(self, trainer: Trainer, on_keeping: Callable[[str], None]) -> None:
        self.trainer, self.on_keeping = trainer, on_keeping
        self.max_tokens: int | None = None
        self.facts = Facts()
        #: Why it keeps its batches from now on.
        self.failure: str | None = None
        #: The tokens that the trainer has ``GIVEN`` its model since the latest log, and those that were ``COMPUTED``.
        self.tokens: Counter[str] = Counter()
        self.is_collecting = self._is_idle = self._is_verified = self._has_warned = False
        self._waiting: list[object] = []
        self._collected: list[Collected] = []
        #: The model with its wrappers, and the loss, as the trainer calls them.
        self._calls: tuple[Any, Any] = (None, None)

    def why_not(self) -> str | None:
        """Why the trainer keeps its batches, whatever they hold."""
        try:
            self._policy_and_loss()
        except Indivisible as refusal:
            return str(refusal)
        return None

    def begin(self, batches: list[object]) -> None:
        reason = self.why_not()
        self._waiting, self._collected = [] if reason else list(batches), []
        if reason:
            self.on_keeping(keeps_batches(reason, self.max_tokens))

    def takes(self, batch: object) -> bool:
        return bool(self._waiting) and self._waiting[0] is batch

    def training_step(
        self, step: Callable[[], torch.Tensor], is_idle: bool, prepared: list[Installation]
    ) -> torch.Tensor:
        """Around that of a batch which it ``takes``. The last returns the loss of the whole step."""
        accelerator, losses = self.trainer.accelerator, []
        backward = accelerator.backward

        def run_after_the_last(loss: torch.Tensor, **options: Any) -> None:
            if not self._waiting:
                batches, self._collected = self._collected, []
                passes = Passes(self.trainer, *self._calls, partial(backward, **options), batches)
                losses.append(self._run(passes, prepared))

        del self._waiting[0]
        with setting(accelerator, backward=run_after_the_last), setting(self, is_collecting=True, _is_idle=is_idle):
            nothing = step()
        return losses[0].to(nothing) if losses else nothing

    def collect(self, compute_loss: Callable[..., Any], model: Any, batch: Batch, step_items: Any, share: float) -> Any:
        """In place of ``compute_loss``."""
        trainer, self._calls = self.trainer, (model, compute_loss)
        batches = trainer.current_gradient_accumulation_steps if averages_batches(trainer, step_items) else 1
        self._collected.append(Collected(batch, step_items, share / batches, self._is_idle))
        return torch.zeros((), device=trainer.args.device)

    def tokens_saved(self) -> float:
        """Since the latest call, on all ranks. Every rank must call it."""
        total = sum(ranks_of(self.trainer).gather(self.tokens), Counter[str]())
        self.tokens.clear()
        return 1 - total[COMPUTED] / total[GIVEN] if total[GIVEN] else 0.0

    def _policy_and_loss(self) -> tuple[Installation, Loss]:
        """Raises ``Indivisible``."""
        trainer, arguments, policy = self.trainer, self.trainer.args, installation_of(self.trainer.model)
        if self.failure is not None or policy is None:
            raise Indivisible(self.failure or "its model cannot be prepared")
        loss = loss_of(trainer)
        if policy.behaviour.method == Method.UNPADDED:
            raise Indivisible("padding changes this model's outputs")
        if arguments.n_gpu > 1 or trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise Indivisible("DataParallel or context parallelism cuts them up")
        if arguments.device.type == "xla" or ranks_of(trainer).processes != arguments.world_size:
            raise Indivisible("its device needs fixed shapes, or its ranks cannot exchange examples")
        if any(word in str(arguments.optim).lower() for word in ("lomo", "layerwise")):
            raise Indivisible("its optimizer updates the weights in each backward pass")
        if getattr(arguments, "activation_offloading", False):
            raise Indivisible("activation_offloading follows one forward and one backward pass for each batch")
        has_fixed_shapes = is_compiled(trainer) or getattr(trainer.data_collator, "pad_to_length", None)
        if self.max_tokens is None and (has_fixed_shapes or trainer.accelerator.mixed_precision == "fp8"):
            raise Indivisible(
                "passes would have other shapes than it has compiled or padded for; max_tokens allows that"
            )
        return policy, loss

    def _run(self, passes: Passes, prepared: list[Installation]) -> torch.Tensor:
        try:
            offering = Offering(self.trainer, *self._policy_and_loss(), prepared, self.facts)
            division, counts = self._divide(offering, passes)
        except Indivisible as refusal:
            self.on_keeping(f"in this step and any like it, {keeps_batches(str(refusal), self.max_tokens)}")
            return passes.run_as_given()
        if division is None:
            return passes.run_as_given()
        if division.largest > division.max_tokens and self.max_tokens and not self._has_warned:
            self._has_warned, size = True, math.ceil(division.largest)
            message = f"an example or a pair of {size:,} tokens is above max_tokens={self.max_tokens}, and runs alone"
            warnings.warn(message, stacklevel=2)
        given = self.tokens[GIVEN] + sum(offering.slots(each.batch) for each in passes.batches if not each.is_idle)
        loss = self._run_division(passes, division, counts, offering)
        self.tokens[GIVEN] = given
        if offering.policy.calls is None:  # an encoder-decoder does not count for itself
            self.tokens[COMPUTED] += passes.slots
        return loss

    def _divide(self, offering: Offering, passes: Passes) -> tuple[Division | None, list[int]]:
        """With the number of units in each batch."""
        ranks, units = ranks_of(self.trainer), list[Unit]()
        if ranks.count == len(passes.batches) == 1 and not (self.max_tokens or self.facts.pack_length):
            return None, []
        offer: Offer | Indivisible
        try:
            units, offer = offering.offer(passes.batches)
        except Indivisible as refusal:  # which the other ranks must hear of
            offer = refusal
        return divide(ranks, units, offer, self.max_tokens), offer.counts if isinstance(offer, Offer) else []

    def _run_division(self, passes: Passes, division: Division, counts: list[int], offering: Offering) -> torch.Tensor:
        if not offering.loss.is_outside_model:
            return passes.run_with_the_models_loss(division, offering)
        recorded = passes.run_and_record(division, offering)
        # Only until it has held once: later, rounding may put a ratio on the other side of a clip.
        agrees = self._is_verified or recorded.agrees(counts, division)
        self._is_verified = bool(agrees)
        if agrees is not False:
            return recorded.log(counts)
        self.failure = _OTHER_GRADIENTS
        if self.trainer.is_deepspeed_enabled:  # it has updated the weights in the last backward pass
            raise SetupError(f"this trainer's steps cannot be divided, since {_OTHER_GRADIENTS}: do not prepare it")
        warnings.warn(f"this trainer keeps its batches, since {_OTHER_GRADIENTS}", stacklevel=2)
        passes.model.zero_grad()
        return passes.run_as_given()
