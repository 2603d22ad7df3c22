"""One rank's batches as units, with the weights that the trainer gave them and the tokens that its models compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Trainer

from hf_packing.compat.trainer import is_compiled
from hf_packing.core import columns as c
from hf_packing.planning.step_costs import Form, Item
from hf_packing.training.batches.layout import Batch, padding_mask
from hf_packing.training.batches.loss import STEP_ITEMS, Arrays, count_trained
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.model_parts import config_of, is_classifier, unwrap
from hf_packing.training.isolation.patching.install import Installation, installation_of
from hf_packing.training.isolation.patching.layers import has_neftune, rope_limit
from hf_packing.training.steps.division import Offer
from hf_packing.training.steps.losses import Loss, Mean, Reduction
from hf_packing.training.steps.units import Indivisible, Unit, cut, on_host

#: Above the ids of any vocabulary, so that the same tokens at other positions are not taken for a shared prefix.
_POSITION_SHIFT = 19


class Collected(NamedTuple):
    """One of the trainer's batches, as its ``compute_loss`` was given it."""

    batch: Batch
    step_items: Any
    #: What the trainer multiplies its loss by.
    factor: float
    is_idle: bool


@dataclass
class Facts:
    """What a trainer's check of itself has shown, and what is known of its rows."""

    #: Its models leave out padding and repeats, in calls as its loss makes them.
    takes_trees: bool = False
    reduction: Reduction | None = None
    #: The limit of a pack.
    pack_length: int | None = None


@dataclass
class Offering:
    """For one step of a trainer whose model is prepared."""

    trainer: Trainer
    policy: Installation
    loss: Loss
    #: All its models that are prepared.
    prepared: list[Installation]
    facts: Facts

    def offer(self, batches: Sequence[Collected]) -> tuple[list[Unit], Offer]:
        """Raises ``Indivisible``."""
        by_batch = [[] if each.is_idle else self._units(each) for each in batches]
        units = [unit for own in by_batch for unit in own]
        if len({(unit.is_packed, *unit.values, *unit.examples[0].keys() - {c.LOSS_WEIGHTS}) for unit in units}) > 1:
            raise Indivisible("its batches differ in form")
        is_packed, installations = any(unit.is_packed for unit in units), self._installations()
        takes_trees = self.facts.takes_trees and all(installations) and not is_compiled(self.trainer)
        skips_untrained = all(each and each.behaviour.skips_untrained for each in installations)
        skips_untrained &= self.trainer.label_smoother is None and not is_compiled(self.trainer)
        is_compact = takes_trees and (skips_untrained or is_classifier(self.trainer.model))
        form = Form.PACKED if is_packed else Form.SKIPS_PADDING if is_compact else Form.PADDED
        shares = takes_trees and all(each and each.options.sharing != Sharing.NEVER for each in installations)
        shares = shares and not (is_packed and has_neftune(self._model))
        # A mixer runs over each example from its start, and past its limit a rotary embedding rules a tree out.
        has_mixers = any(each and each.calls and each.calls.triage.has_mixers for each in installations)
        counts_copies = has_mixers or (is_packed and (not skips_untrained or self._rope_limit is not None))
        items = [self._item(unit, counts_copies) for unit in units]
        largest = max(self.slots(each.batch) for each in batches)
        return units, Offer(items, list(map(len, by_batch)), form, shares, self._budget(largest, is_packed, shares))

    def slots(self, batch: Batch) -> int:
        """Its tokens, with the padding."""
        return sum(batch[side.tokens].numel() for side in self.loss.columns.sides)

    @property
    def can_weigh_tokens(self) -> bool:
        """Whether units of different weights can share a pass."""
        is_causal = self.policy.behaviour.skips_untrained and c.LABELS in self.loss.columns.sides[0].others
        is_plain = self.trainer.label_smoother is None and not self.trainer.args.use_liger_kernel
        return self.loss.is_outside_model or (is_causal and is_plain and not is_compiled(self.trainer))

    @property
    def _model(self) -> Any:
        return unwrap(self.trainer.model)

    @property
    def _rope_limit(self) -> int | None:
        return rope_limit(config_of(self._model).get_text_config())

    def _installations(self) -> list[Installation | None]:
        reference = getattr(self.trainer, "ref_model", None)
        is_run = reference is not None and not getattr(self.trainer, "precompute_ref_logps", False)
        return [self.policy, *([installation_of(reference)] if is_run else [])]

    def _budget(self, largest: int, is_packed: bool, shares: bool) -> int | None:
        """A pack that shares stores many times the tokens that it was made to compute."""
        if not is_packed:
            return largest
        if self.facts.pack_length is None or len(self.loss.columns.sides) > 1:
            return None if shares else largest
        return min(largest, self.facts.pack_length * int(self.trainer.args.per_device_train_batch_size))

    def _units(self, collected: Collected) -> list[Unit]:
        batch = on_host(collected.batch)
        units = cut(batch, self.loss.columns)
        if not units[0].is_packed:
            self._refuse_where_padding_counts(batch, units)
        if self.loss.mean == Mean.LABELS:
            weight = self._count_labels(collected._replace(batch=batch), units)
        else:
            weight = 1 / (len(units) if self.loss.mean == Mean.UNITS else max(float(batch[STEP_ITEMS]), 1))
        for unit in units:
            unit.weight = collected.factor * weight
        return units

    def _count_labels(self, collected: Collected, units: list[Unit]) -> float:
        """Returns the weight of one in the batch's loss."""
        trainer, reduction, step_items = self.trainer, self.facts.reduction, collected.step_items
        if c.LABELS not in collected.batch or reduction is None:
            raise Indivisible("a trial did not show that its loss is a mean over labels")
        for unit in units:
            unit.items = _trained_labels(unit, reduction.shifts_labels)
        items = sum(unit.items for unit in units)
        if items != count_trained(collected.batch, reduction.shifts_labels):
            raise Indivisible("its loss reads the padding, or goes from one example of a pack to the next")
        if step_items is None or not (self.loss.is_outside_model or trainer.model_accepts_loss_kwargs):
            return 1 / max(items, 1)
        # The ranks' gradients are averaged, and the trainer makes up for that.
        ranks = trainer.args.world_size // trainer.get_tp_size() if trainer.args.average_tokens_across_devices else 1
        return float(ranks / max(float(step_items) if reduction.follows_step_items else items, 1))

    def _refuse_where_padding_counts(self, batch: Batch, units: list[Unit]) -> None:
        sides, calls = self.loss.columns.sides, self.policy.calls
        if has_neftune(self._model):
            raise Indivisible("NEFTune scales its noise by the width of a padded batch")
        # Two sides may each come from another batch, so each is held to its share.
        if self._rope_limit and max(batch[side.tokens].shape[1] for side in sides) * len(sides) >= self._rope_limit:
            raise Indivisible("the model's rotary frequencies change with the width of a padded batch")
        is_on_the_left = sides[0].is_prompt or any(any(unit.offsets) for unit in units)
        if is_on_the_left and not self.policy.behaviour.counts_left_padding:
            raise Indivisible("its batches are padded on the left, and this model cannot be told where its rows begin")
        if is_classifier(self._model) and self.policy.behaviour.causal and calls is not None:
            ids, real = batch[c.INPUT_IDS], padding_mask(batch)
            real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
            has_pad_id = getattr(calls.triage.config, "pad_token_id", None) is not None
            if not has_pad_id or not calls.triage.padding_is_unread(ids, real, None):
                raise Indivisible("the model finds the end of a row by config.pad_token_id, which is not the padding")

    def _item(self, unit: Unit, counts_copies: bool) -> Item:
        sides = self.loss.columns.sides
        sequences = [
            np.concatenate([example[side.tokens] for side in sides]).astype(np.uint32)
            + np.uint32((int(example.get(c.POSITION_IDS, [offset])[0]) << _POSITION_SHIFT) % 2**32)
            for example, offset in zip(unit.examples, unit.offsets, strict=True)
        ]
        widths = tuple(max(len(example[side.tokens]) for example in unit.examples) for side in sides)
        trained = sum(map(len, sequences)) if counts_copies else sum(map(_head_positions, unit.examples))
        return Item(sequences, trained, None if self.can_weigh_tokens else f"{unit.weight:.5g}", widths)


def _trained_labels(unit: Unit, shifts: bool) -> int:
    """Takes out a first label that nothing predicts, since in a pack the example before would."""
    if c.LABELS in unit.values:
        label = unit.values[c.LABELS]
        return 1 if label.dtype.kind == "f" else int((label != c.IGNORE).sum())
    (example,) = unit.examples
    if shifts and example[c.LABELS][0] != c.IGNORE:
        example[c.LABELS] = np.append(c.IGNORE, example[c.LABELS][1:])
    return int((example[c.LABELS] != c.IGNORE).sum())


def _head_positions(example: Arrays) -> int:
    if c.LABELS in example:
        return int((example[c.LABELS] != c.IGNORE).sum())
    if "completion_mask" in example:
        return int(example["completion_mask"].sum())
    return len(example.get("completion_ids", ()))
