"""What a collator's batches will make its model compute, as the items and the budget of ``plan_step``."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.planning.step_costs import Form, Item
from hf_packing.planning.steps import StepPlan, plan_step
from hf_packing.training.batches.layout import Row
from hf_packing.training.collators.examples import Bundle
from hf_packing.training.collators.packed import PackedCollator
from hf_packing.training.collators.padding import PaddingCollator, is_pair
from hf_packing.training.isolation.behaviour import Method, Sharing
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.isolation.patching.layers import has_neftune
from hf_packing.training.isolation.patching.triage import Triage

#: Without ``max_tokens``, a pass holds as many tokens as the step's longest row, or so many if that is shorter.
_LEAST_DEFAULT_TOKENS = 2048


class Offer(NamedTuple):
    """What a rank tells the others of its rows. Each item's ``width`` is that of its ids and that of its labels."""

    items: list[Item]
    longest_row: int
    has_pairs: bool
    has_token_types: bool


class PassPlanner:
    """Any other collator than ``PackedCollator`` is taken to pad, and its model to compute the padding."""

    def __init__(self, collator: object, max_tokens: int | None) -> None:
        self.collator, self.max_tokens = collator, max_tokens
        self.packed = collator if isinstance(collator, PackedCollator) else None
        self._multiple: int = getattr(collator, "pad_to_multiple_of", None) or 1
        self._fixed_width = self.packed.pad_to_length if self.packed else None
        if max_tokens and self._fixed_width and max_tokens < self._fixed_width:
            raise SetupError(f"max_tokens is {max_tokens}, but the collator pads each row to {self._fixed_width}")

    def offer(self, by_row: Sequence[list[Bundle]]) -> Offer:
        items = [list(map(self._item, bundles)) for bundles in by_row]
        examples = [example for bundles in by_row for bundle in bundles for example in bundle]
        return Offer(
            [item for own in items for item in own],
            max((sum(map(stored_tokens, own)) for own in items), default=0),
            self.packed.has_pairs if self.packed else any(map(_has_target, examples)),
            any(example.get(c.TOKEN_TYPE_IDS) is not None for example in examples),
        )

    def plan(self, offers: Sequence[Offer]) -> tuple[StepPlan, int]:
        """From an offer of each rank. Also the most tokens that a pass of several items may compute."""
        items, ranks = [item for offer in offers for item in offer.items], len(offers)
        budget = self.max_tokens or max(_LEAST_DEFAULT_TOKENS, *(offer.longest_row for offer in offers))
        blank = getattr(self.collator, "blank_image_tokens", 0) if ranks > 1 else 0
        makes_one_row = self.packed is not None and self.packed.makes_one_row
        if makes_one_row and self._fixed_width:
            budget = self._fixed_width
        if not makes_one_row or self._runs_padded():
            has_pairs = any(offer.has_pairs for offer in offers)
            return plan_step(
                [self._padded(item, has_pairs, blank) for item in items], ranks, budget, Form.PADDED
            ), budget
        budget = max(1, budget // self._multiple * self._multiple - (0 if self._fixed_width else self._rounded(blank)))
        triage = self._triage_if_sharing(any(offer.has_token_types for offer in offers))
        # By default a shared token counts for each copy, since each has its logits unless the call says `loss_only`.
        is_free = triage is not None and self.max_tokens is not None and self._copies_are_free(triage, items)
        items = [Item(item.sequences, item.trained if is_free else stored_tokens(item)) for item in items]
        return plan_step(items, ranks, budget, Form.PACKED, shares_prefixes=triage is not None), budget

    def _item(self, bundle: Bundle) -> Item:
        sequences, trained, labels_width = [], 0, 0
        for example in bundle:
            ids, mask = np.asarray(example[c.INPUT_IDS], np.int32), np.asarray(example.get(c.ATTENTION_MASK))
            is_trimmed = isinstance(self.collator, PackedCollator | PaddingCollator) and mask.shape == ids.shape
            sequences += [ids[mask != 0]] if is_trimmed else list(np.atleast_2d(ids))
            labels = np.asarray(example.get(c.LABELS))
            trained += int((labels != c.IGNORE).sum()) if labels.ndim == 1 else len(sequences[-1])
            labels_width = max(labels_width, labels.size)
        return Item(sequences, trained, width=(max(map(len, sequences)), labels_width))

    def _padded(self, item: Item, has_pairs: bool, blank: int) -> Item:
        source, target = np.asarray(item.width).tolist()
        if self._fixed_width and self.packed and not self.packed.makes_one_row:
            source = self._fixed_width
        return Item(item.sequences, width=(self._rounded(source + blank), self._rounded(target) * has_pairs))

    def _rounded(self, tokens: int) -> int:
        return -(-tokens // self._multiple) * self._multiple

    def _triage(self) -> Triage | None:
        model = self.packed.model if self.packed else None
        installation = None if model is None else installation_of(model)
        return installation.calls.triage if installation and installation.calls else None

    def _runs_padded(self) -> bool:
        """Whether the model makes a padded row of each example of a pack."""
        triage = self._triage()
        return self.packed is None or self.packed.has_pairs or (triage is not None and triage.method() != Method.LAYERS)

    def _triage_if_sharing(self, has_token_types: bool) -> Triage | None:
        triage, collator = self._triage(), self.packed
        if triage is None or collator is None or triage.options.sharing == Sharing.NEVER:
            return None
        # Any further input may tell equal ids apart, and so does NEFTune's noise.
        has_only_ids = not (has_token_types or collator.takes_images or set(collator.keep_columns) - {c.LOSS_WEIGHTS})
        return triage if has_only_ids and triage.takes_trees() and not has_neftune(triage.backbone) else None

    def _copies_are_free(self, triage: Triage, items: Sequence[Item]) -> bool:
        """Those who pad want few shapes, a mixer runs over each whole example, and LongRoPE rules a tree out."""
        longest = max(len(ids) for item in items for ids in item.sequences)
        is_within_limit = triage.rope_limit is None or longest < triage.rope_limit
        return is_within_limit and not (self._fixed_width or self._multiple > 1 or triage.has_mixers)


def stored_tokens(item: Item) -> int:
    return sum(map(len, item.sequences))


def _has_target(example: Row) -> bool:
    is_list = np.ndim(example.get(c.LABELS, 0)) == 1 and np.ndim(example[c.INPUT_IDS]) == 1
    return is_list and (c.TARGET_SEQ_LENGTHS in example or is_pair(example))
