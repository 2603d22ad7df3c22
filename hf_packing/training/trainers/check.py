"""A prepared trainer's check of itself: a few tokens of a real batch, through its whole model and its own loss."""

import copy
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from hf_packing.compat.trainer import has_users_loss, shifts_labels
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting, setting_all
from hf_packing.core.errors import IsolationError, PackingError, SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, has_token_labels, may_show_boundaries, segments_of
from hf_packing.training.batches.loss import count_trained, weight_entries
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.model_parts import config_of, unwrap
from hf_packing.training.isolation.patching.forwards import Forward
from hf_packing.training.isolation.patching.install import Installation
from hf_packing.training.isolation.probing import running
from hf_packing.training.steps.losses import Reduction
from hf_packing.training.trainers.samples import two_examples, two_rows, with_labels, with_padding

#: The two runs have other shapes, and so other kernels and other rounding. A leak is far above this.
_ALLOWANCE = 4
_PRECISIONS = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}


class SelfCheck:
    """Every rank makes the same calls, and comes to the same verdict. Nothing is left of them afterwards."""

    def __init__(
        self, trainer: Trainer, prepared: list[Installation], loss: Forward, model: Any, batch: Batch, step_items: Any
    ) -> None:
        self.trainer, self.installations, self.compute_loss = trainer, prepared, loss
        self.model = model.module if isinstance(model, torch.nn.DataParallel) else model
        self.limit = _ALLOWANCE * running.tolerance_of(model, _PRECISIONS.get(trainer.accelerator.mixed_precision))
        may_have_packs = torch.is_tensor(batch.get(c.INPUT_IDS)) and may_show_boundaries(batch)
        self.has_packs = self._on_any_rank(SEGMENT_IDS in batch or (may_have_packs and segments_of(batch).max() > 1))
        self.is_users = has_users_loss(trainer)
        self.plain, self.ours = two_examples(batch) if self.has_packs else (with_labels(two_rows(batch)),) * 2
        if self.is_users and not self.has_packs:
            self.plain = self.ours = with_padding(self.ours)
        # One count for all runs, so that a loss which divides by it is no mean over its batch.
        self.step_items = None if step_items is None else torch.tensor(16, device=trainer.args.device)
        #: That of the prepared run, unless it could not be made.
        self.loss: float | None = None
        self.is_random = False
        #: Whether the latest run left out padding and repeats in each of its calls, and whether the prepared run did.
        self._has_trees = self.takes_trees = False

    def difference_from_plain(self) -> str | None:
        """In words."""
        self.plain_states: list[torch.Tensor] = []
        expected_loss, expected, failure = self._try(self.plain, is_bypassed=True)
        if self._on_any_rank(failure is not None):  # the user's loss may need gradients, or more than these tokens
            reason = f"its loss cannot be checked on a part of a batch without gradients ({failure!r})"
            return reason if self.has_packs or self.installations else None
        self.loss, found, failure = self._try(self.ours, saves_at_any_cost=True)
        # One rank's sample may rule a tree out, but all must plan their passes alike.
        self.takes_trees = self._on_any_rank(self._has_trees and bool(found))
        pairs = zip(found, expected, strict=True) if len(found) == len(expected) else ()
        error_of_states = max((running.error_of(*pair) for pair in pairs if pair[0].shape == pair[1].shape), default=0)
        is_same = np.isclose(self.loss, expected_loss, rtol=self.limit, atol=self.limit, equal_nan=True)
        if not self._on_any_rank(failure is not None or not is_same or error_of_states > self.limit):
            return None
        if failure is not None:
            return f"a trial failed with {failure!r}"
        return f"a trial gave the loss {self.loss:.5g} for {expected_loss:.5g}, and states off by {error_of_states:.2g}"

    def refuse_if_packs_differ(self) -> None:
        """Once the savings are off. Noise that could not be held steady is switched off too."""
        difference = self.difference_from_plain() if self.has_packs else None
        if difference is not None and self._on_any_rank(self.is_random):
            with running.evaluating(self.model):
                self.is_random, difference = False, self.difference_from_plain()
        if difference is not None and self.loss is not None and not self._on_any_rank(self.is_random):
            raise IsolationError(
                f"this trainer gives other results on a pack than on its examples alone: {difference}. An adapter, a "
                "hook or the loss reads the shape of the batch, or a call leaves out segment_ids. Have it follow "
                "segment_ids, or use dataset.bucket(...) with PaddingCollator"
            )

    def refuse_unused_weights(self, rows_have_weights: bool, must_be_linear: bool) -> None:
        """TRL's head gives weighted log-probabilities, which is right only for a loss that is linear in them."""
        if not self._on_any_rank(rows_have_weights or c.LOSS_WEIGHTS in self.ours):
            return
        labels = self.ours[c.LABELS if c.LABELS in self.ours else c.INPUT_IDS]
        ramp = torch.linspace(0, 4, labels.numel(), device=labels.device).view(labels.shape)
        losses = [self._try(self.ours | weight_entries(1 + step * ramp))[0] for step in range(2 + must_be_linear)]
        is_linear = not must_be_linear or np.isclose(losses[2] - losses[1], losses[1] - losses[0], rtol=1e-2, atol=0)
        if self._on_any_rank(not abs(losses[1] - losses[0]) > 0 or not is_linear):
            raise SetupError(
                "this trainer's loss does not apply the batch's loss_weights, which weighting=\"example\" needs too. "
                "Label smoothing, compute_loss_func and TRL's other losses cannot; in a compute_loss of your own, "
                "return the model's loss, or multiply each token's loss by inputs.pop('loss_weights')"
            )

    def is_mean_over_batch(self) -> bool:
        """Whether the loss is the mean over the batch's own labels, and not, say, their sum over the step's count."""
        if not has_token_labels(self.ours) or self.loss is None:
            return c.LABELS in self.ours and self.loss is not None
        labels = self.ours[c.LABELS]
        numbers = (labels != c.IGNORE).flatten().cumsum(0).view(labels.shape)
        is_last = 3 * numbers > 2 * numbers.max()
        parts = [self.ours | {c.LABELS: labels.masked_fill(mask, c.IGNORE)} for mask in (is_last, ~is_last)]
        counts = [count_trained(part, shifts_labels(self.trainer)) for part in parts]
        losses = [self._run(part)[0] for part in parts]
        # An encoder-decoder makes its inputs from the labels, so they change too. A sum would be off by nearly half.
        is_rough = getattr(getattr(unwrap(self.model), "config", None), "is_encoder_decoder", False)
        allowed = 0.25 if is_rough else min(self.limit, 0.02)
        # A single label shows nothing, so such a rank leaves the verdict to the others.
        differs = all(counts) and not np.isclose(np.average(losses, weights=counts), self.loss, allowed, 0)
        return self._on_any_rank(all(counts)) and not self._on_any_rank(differs)

    def reduction(self) -> Reduction | None:
        """What the model's loss makes of its labels. None unless it divides by the step's items or ignores them."""
        rows = slice(None if self.has_packs else 1)
        sample = {name: each[rows] if torch.is_tensor(each) and each.ndim else each for name, each in self.ours.items()}
        if not torch.is_tensor(sample.get(c.LABELS)):
            return None
        labels = sample[c.LABELS].as_subclass(torch.Tensor).clamp(min=0)

        def loss(labels: torch.Tensor, times: int = 1) -> float:
            # Labels on the padding rule a tree out, and a rank with padding would make other calls than one without.
            with setting(self, step_items=None if self.step_items is None else times * self.step_items):
                return self._try(sample | {c.LABELS: labels}, is_bypassed=not self.has_packs)[0]

        whole = loss(labels)
        halved = whole if self.step_items is None else loss(labels, times=2)
        ratio = next((ratio for ratio in (1, 2) if abs(whole - ratio * halved) < 0.1 * whole), None)
        may_shift = has_token_labels(sample) and not config_of(self.model).is_encoder_decoder
        shifts = may_shift and loss(torch.cat([labels[:, :1] * 0 + c.IGNORE, labels[:, 1:]], dim=1)) == whole
        return None if ratio is None else Reduction(shifts_labels=shifts, follows_step_items=ratio == 2)

    def _on_any_rank(self, mine: bool) -> bool:
        return bool(self.trainer.accelerator.gather(torch.tensor([int(mine)], device=self.trainer.args.device)).any())

    def _try(self, batch: Batch, **options: object) -> tuple[float, list[torch.Tensor], Exception | None]:
        try:
            return *self._run(batch, **options), None
        except Exception as error:
            if isinstance(error, PackingError) and self.has_packs:
                raise
            return np.nan, [], error

    def _observe(
        self, found: list[torch.Tensor], states: torch.Tensor, real: torch.Tensor | None, call: Call
    ) -> torch.Tensor:
        """On packs, the loss always gets the plain run's states, so that no rounding hides what it makes of them.

        The first example's are magnified. Its one label then stands out, and shows the weight that the loss gives it.
        """
        self._has_trees &= call.tree is not None
        is_masked = real is not None and real.shape == states.shape[:2]
        found.append(states[real.to(states.device)] if real is not None and is_masked else states.flatten(0, -2))
        self.plain_states += found[len(self.plain_states) :]
        plain = self.plain_states[len(found) - 1]
        if self.is_users and not self.has_packs and call.tree is not None:  # so that a small term which reads it shows
            return torch.where(call.segments[..., None].to(states.device) > 0, states, 64 * states)
        if not self.has_packs or plain.numel() != states.numel():
            return states
        return torch.cat([plain[: len(plain) // 2] * 64, plain[len(plain) // 2 :]]).view(states.shape)

    def _run(self, batch: Batch, **options: object) -> tuple[float, list[torch.Tensor]]:
        """The loss, and the hidden states of each call of a prepared model."""
        states: list[torch.Tensor] = []
        changes: list[tuple[object, dict[str, object]]] = [(each.options, options) for each in self.installations]
        observer, self._has_trees = partial(self._observe, states), True
        changes += [(each.calls, {"observer": observer}) for each in self.installations if each.calls]
        device = self.trainer.args.device
        with setting_all(changes), _without_trace(self.trainer, self.model), _SteadyNoise():
            before = _random_states(device)
            try:
                loss = self.compute_loss(self.model, copy.copy(batch), num_items_in_batch=self.step_items)
            except _StopAtBackward as stop:
                (loss,) = stop.args
            self.is_random |= not all(map(torch.equal, before, _random_states(device)))
        return float(loss.float().mean()), states


class _StopAtBackward(BaseException):
    """Ends a ``training_step`` of the user's before it changes anything. It carries the loss."""


def _stop(loss: torch.Tensor, **options: object) -> None:
    raise _StopAtBackward(loss)


class _SteadyNoise(TorchFunctionMode):  # type: ignore[misc]
    """Each draw gives one value. Noise then has its size, but does not depend on where a token lies in the batch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "backward":
            _stop(args[0])
        if "dropout" in name and name != "native_dropout":
            return args[0]
        if name in ("uniform_", "normal_"):  # the upper bound, or the spread
            return args[0].fill_([1, *args[1:], *(kwargs[key] for key in ("to", "std") if key in kwargs)][-1])
        if name in ("rand", "randn", "rand_like", "randn_like") and "generator" not in kwargs:
            return getattr(torch, "ones_like" if "like" in name else "ones")(*args, **kwargs) * 0.75
        return function(*args, **kwargs)


def _random_states(device: torch.device) -> list[torch.Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextmanager
def _without_trace(trainer: Trainer, model: torch.nn.Module) -> Iterator[None]:
    """No gradients, dropout or compiling. The random state, the logs and whatever the loss counts stay as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kept = list(_copies([trainer, *vars(type(trainer)).values(), *model.buffers()], type(trainer).__module__))
    try:
        with (
            running.same_random_state(trainer.args.device),
            setting(trainer, log=lambda *arguments, **keywords: None),
            setting(trainer.accelerator, backward=_stop),
            running.without_dropout(model),
            running.without_zero_weights(torch.nn.Module() if trainer.is_fsdp_enabled else model),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.clear_autocast_cache()
        for holder, content in kept:
            if torch.is_tensor(holder) and not torch.equal(holder, content):
                holder.data.copy_(content)
            elif not torch.is_tensor(holder) and _ids_in(holder) != _ids_in(content):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(content)


def _ids_in(holder: Any) -> list[int]:
    return list(map(id, holder.values() if isinstance(holder, dict) else holder))


def _copies(values: Any, own_module: str, depth: int = 4) -> Iterator[tuple[Any, Any]]:
    """The small containers and tensors among ``values`` and within them, each with a copy of what it holds."""
    for value in values if depth else ():
        is_users = type(value).__module__ == own_module and hasattr(value, "__dict__")
        value = vars(value) if is_users else value
        if type(value) is torch.Tensor and value.numel() <= 2**14 and not value.is_meta:
            yield value, value.detach().clone()
        elif isinstance(value, dict | list | set | deque) and len(value) <= 2**10:
            yield value, dict(value) if isinstance(value, dict) else list(value)
            yield from _copies(value.values() if isinstance(value, dict) else value, own_module, depth - 1)
