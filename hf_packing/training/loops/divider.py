"""From the rows that each rank has read for a step, to the batches that each rank computes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_packing.compat.collators import harms_labels, makes_labels
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, Layout, Row, segments_of
from hf_packing.training.batches.marks import marked
from hf_packing.training.collators.examples import Bundle, bundles_in
from hf_packing.training.collators.masking import seeded_masks
from hf_packing.training.collators.packed import PackedCollator
from hf_packing.training.collators.padding import PaddingCollator
from hf_packing.training.feeds.collate import USE_OURS, Collate
from hf_packing.training.feeds.handing_out import Share, hand_out
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.isolation.patching.arguments import has_own_mask
from hf_packing.training.loops.loss_scale import LOSS_SCALE, MUST_SHARE, Pass, loss_scales
from hf_packing.training.loops.pass_planner import PassPlanner, stored_tokens

Collator = Callable[[list[Batch]], Batch]
_USE_OURS = "use hp.PackedCollator(model) or hp.PaddingCollator"
_PADS_FURTHER = f"the collator pads past the longest example, so passes are larger than max_tokens: {_USE_OURS}"
#: The collators of transformers and TRL would make a tensor of each of these, or fail.
_NOT_FOR_THEIRS = {*c.NOTES, *c.KEPT_BY_NAME, c.POSITION_IDS, c.TARGET_SEQ_LENGTHS, c.LOSS_WEIGHTS}


class Divider:
    """For one collator. Only the tokens go to all ranks; an example goes to the one that computes it."""

    def __init__(self, collator: Collator, max_tokens: int | None) -> None:
        self.planner = PassPlanner(collator, max_tokens)
        self.is_ours = isinstance(collator, PackedCollator | PaddingCollator)
        is_theirs = str(getattr(collator, "__module__", "")).startswith(("transformers.", "trl."))
        self._collate = Collate(_OnNumbers(collator) if is_theirs else collator, not self.is_ours, None, (), True, None)

    def __call__(self, rows: Sequence[Row], ranks: Ranks, seed: tuple[int, ...]) -> list[Pass]:
        """Equally many on each rank, and none if no rank has an example. Every rank must call it."""
        by_row = [bundles_in(row, self.planner.packed.keep_columns if self.planner.packed else ()) for row in rows]
        offers = ranks.gather(self.planner.offer(by_row))
        items = [item for offer in offers for item in offer.items]
        if not items:
            return []
        plan, budget = self.planner.plan(offers)
        tokens, examples = np.array([(stored_tokens(item), len(item.sequences)) for item in items]).T
        own = [bundle for bundles in by_row for bundle in bundles]
        batches = [self._batch(share, seed) for share in hand_out(plan, [offer.items for offer in offers], own, ranks)]
        passes = []
        for batch, scale, numbers in zip(batches, loss_scales(batches, ranks), plan.passes[ranks.rank], strict=True):
            must_share = SEGMENT_IDS in batch and len(numbers) > 1 and tokens[numbers].sum() > budget
            arguments = {**batch, LOSS_SCALE: scale, **({MUST_SHARE: True} if must_share else {})}
            passes.append(Pass(arguments, float(examples[numbers].sum() * ranks.count / examples.sum())))
            if not self.is_ours and len(numbers) > 1 and np.prod(np.shape(batch.get(c.INPUT_IDS, 0))) > budget:
                warnings.warn(_PADS_FURTHER, stacklevel=2)
        return passes

    def _batch(self, share: Share[Bundle], seed: tuple[int, ...]) -> Batch:
        rows = [example for bundle in share.contents for example in bundle]
        try:
            with seeded_masks(seed):
                loaded = self._collate(rows, (*seed, min(share.numbers)))
        except SetupError as error:  # whose words are for a trainer
            raise SetupError(str(error).replace("the trainer's", "the").replace(USE_OURS, _USE_OURS)) from error
        if not self.is_ours:
            loaded = loaded._replace(batch=_kept_apart(loaded.batch, len(rows)))
        return (loaded.idle() if share.is_idle else loaded).batch


def _kept_apart(batch: Batch, examples: int) -> Batch:
    """Where another collator has joined the examples, only a prepared model is sure to heed their positions."""
    if not isinstance(batch, Mapping):
        raise SetupError(f"the collator must give a dict for model(**batch), not a {type(batch).__name__}")
    ids: Any = batch.get(c.INPUT_IDS)
    if not torch.is_tensor(ids) or len(ids) >= examples or SEGMENT_IDS in batch or has_own_mask(batch):
        return batch
    if len(Layout.of(segments_of(batch)).lengths) < examples:
        raise IsolationError(f"the collator drops examples, or lets them see each other: {_USE_OURS}")
    return {**batch, c.INPUT_IDS: marked(ids, needs_preparing=True, has_packs=True)}


@dataclass
class _OnNumbers:
    """A collator of transformers or TRL, which is given only the columns that can be a model's inputs."""

    collator: Collator

    def __call__(self, rows: list[Batch]) -> Batch:
        if makes_labels(self.collator) and harms_labels(self.collator, has_labels=c.LABELS in rows[0]):
            raise SetupError(f"the collator would put the ids in the place of the rows' labels: {_USE_OURS}")
        names = [name for name in rows[0] if name not in _NOT_FOR_THEIRS and _holds_numbers(rows[0][name])]
        return self.collator([{name: row[name] for name in names} for row in rows])


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return np.asarray(value).dtype.kind in "biuf"
