"""Running one step of a trainer, forward and backward: on passes that were planned, or on its own batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from hf_packing.compat.trainer import on_device, syncing_gradients, without_metrics
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting, setting_all
from hf_packing.training.batches.layout import Batch
from hf_packing.training.batches.loss import STEP_ITEMS
from hf_packing.training.batches.transfers import upload_and_keep
from hf_packing.training.feeds.handing_out import Share
from hf_packing.training.isolation.model_parts import config_of, first_position, is_whole
from hf_packing.training.steps.division import Division
from hf_packing.training.steps.losses import Mean
from hf_packing.training.steps.offers import Collected, Offering
from hf_packing.training.steps.tape import Record, Replay, record
from hf_packing.training.steps.units import Unit, join

#: The loss of a reward model in bfloat16 is rounded to a hundredth. A wrong weight is far above this.
_TOLERANCE = 0.03
#: What is left of a derivative whose terms cancel, as a share of its weight: a KL term's, at the reference.
_ROUNDING = 1e-6


@dataclass
class Passes:
    trainer: Trainer
    #: As the trainer calls it, with its wrappers.
    model: Any
    compute_loss: Callable[..., torch.Tensor]
    backward: Callable[[torch.Tensor], None]
    batches: Sequence[Collected]
    #: The tokens of the passes that have been made, with their padding.
    slots: int = 0

    def run_as_given(self) -> torch.Tensor:
        """Returns this rank's part of the step's loss, as the others do."""
        losses = []
        for number, collected in enumerate(self.batches, 1):
            with self._pass(number == len(self.batches), collected.is_idle):
                loss = self.loss(self.model, collected.batch, collected.step_items) * collected.factor
                self.backward(loss)
            losses.append(torch.zeros_like(loss) if collected.is_idle else loss.detach())
        return self.total(losses)

    def run_with_the_models_loss(self, division: Division, offering: Offering) -> torch.Tensor:
        """Each pass's loss is a mean over its own labels."""
        losses = []
        for each in division.passes:
            items = sum(unit.items for unit in each.contents)
            weight = sum(unit.items * unit.weight for unit in each.contents) / max(items, 1)
            units = (
                [_reweighted(unit, weight) for unit in each.contents] if offering.can_weigh_tokens else each.contents
            )
            batch, counts_for_nothing = self._batch(units, offering), each.is_idle or not items
            with (
                self._pass(each is division.passes[-1], counts_for_nothing),
                _within(division, offering, batch),
            ):
                loss = self.loss(self.model, batch, None) * (items * weight)
                self.backward(loss)
            losses.append(torch.zeros_like(loss) if counts_for_nothing else loss.detach())
        return self.total(losses)

    def run_and_record(self, division: Division, offering: Offering) -> "Recorded":
        """For a loss that is computed outside the model. The ranks' passes differ in size, so it must not gather."""
        found: dict[int, list[Record]] = {}
        alone = dict.fromkeys(("gather", "gather_for_metrics", "reduce"), lambda value, *more, **options: value)
        for each in division.passes:
            batch, rows = self._batch(each.contents, offering), offering.loss.columns.rows
            loss_with = partial(self.loss, batch=batch, step_items=None)
            with self._pass(each is division.passes[-1], False), _within(division, offering, batch):
                with without_metrics(self.trainer), setting(self.trainer.accelerator, **alone):
                    factors = _factors(each, offering.loss.mean) * rows
                    loss, records = record(self.trainer, self.model, loss_with, batch.get(c.POSITION_IDS), factors)
                self.backward(loss)
            for place, number in enumerate([] if each.is_idle else each.numbers):
                found[number] = records[place :: len(each.contents)]
        return Recorded(self, division.bring_home(found), records[0])

    def _batch(self, units: Sequence[Unit], offering: Offering) -> Batch:
        config = config_of(self.trainer.model).get_text_config()
        first = first_position(config, offering.policy.behaviour.counts_from_padding)
        batch = join(units, offering.loss.columns, getattr(config, "pad_token_id", None) or 0, first)
        if offering.loss.mean == Mean.GENERATED_TOKENS:
            batch[STEP_ITEMS] = torch.ones(())
        batch |= {"use_cache": False} if "use_cache" in self.batches[0].batch else {}
        self.slots += offering.slots(batch)
        device = self.trainer.args.device
        uploaded = {name: upload_and_keep(each, device) for name, each in batch.items() if torch.is_tensor(each)}
        return on_device(self.trainer, batch | uploaded)

    def loss(self, model: Any, batch: Batch, step_items: Any) -> torch.Tensor:
        with self.trainer.compute_loss_context_manager():
            return self.compute_loss(model, dict(batch), num_items_in_batch=step_items)

    def total(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """The trainer leaves a loss that is not finite out of its logs, as that of a batch without labels is."""
        each = torch.stack(losses)
        return (each.nan_to_num(0, 0, 0) if self.trainer.args.logging_nan_inf_filter else each).sum()

    @contextmanager
    def _pass(self, is_last: bool, counts_for_nothing: bool) -> Iterator[None]:
        with (
            syncing_gradients(self.trainer, self.model, is_last, accumulates=len(self.batches) > 1),
            zero_gradients(self.model) if counts_for_nothing else nullcontext(),
        ):
            yield


@dataclass
class Recorded:
    """The models' outputs for each unit of this rank's batches."""

    passes: Passes
    records: list[list[Record]]
    like: Record

    def log(self, counts: Sequence[int]) -> torch.Tensor:
        """Have the trainer compute its metrics, and its loss, on its own batches of so many units."""
        with torch.no_grad():
            return self.passes.total([loss for _, loss in self._replays(counts)])

    def agrees(self, counts: Sequence[int], division: Division) -> bool | None:
        """Whether the passes had the gradients of the trainer's own batches. None if there were none to compare."""
        with without_metrics(self.passes.trainer):
            own = [replay.squared_errors(loss) for replay, loss in self._replays(counts) if replay.records]
        weight = max(unit.weight for each in division.passes for unit in each.contents)
        own_sums = sum(own, np.zeros(3)) * [1, 1, (_ROUNDING * weight) ** 2]
        error, size, rounding = np.sum(division.ranks.gather(own_sums), axis=0)
        allowed = _TOLERANCE**2 * size
        if not np.isfinite(error + size) or max(error, allowed) <= rounding:
            return None
        return bool(error <= allowed)

    def _replays(self, counts: Sequence[int]) -> Iterator[tuple[Replay, torch.Tensor]]:
        for collected, stop, count in zip(self.passes.batches, np.cumsum(counts), counts, strict=True):
            by_row = zip(*self.records[stop - count : stop], strict=True)
            replay = Replay([each for row in by_row for each in row], self.like, self.passes.trainer.args.device)
            with setting(self.passes.trainer, ref_model=replay):
                loss = self.passes.loss(replay, collected.batch, collected.step_items) * collected.factor
            yield replay, torch.zeros_like(loss) if collected.is_idle else loss


def _factors(each: Share[Unit], mean: Mean) -> list[float]:
    """They undo the pass's own mean, and give each unit the weight that it had in its batch."""
    divisor = 1 if mean == Mean.GENERATED_TOKENS else max(sum(unit.items for unit in each.contents), 1)
    return [0.0 if each.is_idle else unit.weight * divisor for unit in each.contents]


def _reweighted(unit: Unit, weight: float) -> Unit:
    if not unit.items or abs(unit.weight - weight) <= 1e-6 * weight:
        return unit
    (example,) = unit.examples
    weights = example.get(c.LOSS_WEIGHTS, np.ones(len(example[c.LABELS]))) * (unit.weight / weight)
    return replace(unit, examples=[example | {c.LOSS_WEIGHTS: weights}])


def _within(division: Division, offering: Offering, batch: Batch) -> AbstractContextManager[None]:
    """A pass that fits only as a tree is run as one, however little that saves."""
    must_save = offering.slots(batch) > division.max_tokens
    return setting_all((each.options, {"saves_at_any_cost": True}) for each in offering.prepared if must_save)


@contextmanager
def zero_gradients(model: torch.nn.Module) -> Iterator[None]:
    """For an idle batch. Each weight's own gradient is replaced, since a loss of 0/0 times zero is still NaN."""

    def cut(module: torch.nn.Module, inputs: object = None) -> None:
        for weight in (weight for weight in module.parameters(recurse=False) if weight.requires_grad):
            hooks.enter_context(weight.register_hook(lambda grad: grad if grad is None else torch.zeros_like(grad)))

    with ExitStack() as hooks:
        for module in model.modules():
            cut(module)
            if not all(map(is_whole, module.parameters(recurse=False))):  # FSDP computes with other tensors
                hooks.enter_context(module.register_forward_pre_hook(cut))
        yield
