"""From the units of each rank's batches to each rank's passes, and the way back for what the passes find."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from hf_packing.planning.step_costs import Form, Item, PassCosts
from hf_packing.planning.steps import plan_step
from hf_packing.training.feeds.handing_out import Share, hand_out
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.steps.units import Indivisible, Unit

_T = TypeVar("_T")

#: What one more pass costs beside its tokens, as a share of a full one.
_COST_OF_A_PASS = 0.02


class Offer(NamedTuple):
    """What a rank tells the others of its batches."""

    items: list[Item]
    #: The items in each batch.
    counts: list[int]
    form: Form
    shares_prefixes: bool
    #: The tokens that the trainer would have run in one pass, if that is not what its largest batch computes.
    budget: int | None


@dataclass
class Division:
    """One rank's part of a step."""

    ranks: Ranks
    passes: list[Share[Unit]]
    max_tokens: int
    #: The tokens of the largest pass on any rank, which is above ``max_tokens`` only if one unit is.
    largest: float
    #: Where the numbers of each rank's own units begin.
    firsts: list[int]

    def bring_home(self, found: Mapping[int, _T]) -> list[_T]:
        """From something for each unit that this rank has computed, to that for each unit of its batches."""
        parcels: list[dict[int, _T]] = [{} for _ in range(self.ranks.count)]
        for number, home in zip(found, np.searchsorted(self.firsts, list(found), "right") - 1, strict=True):
            parcels[home][number] = found[number]
        own = {number: each for parcel in self.ranks.exchange(parcels) for number, each in parcel.items()}
        return [own[number] for number in sorted(own)]


def divide(ranks: Ranks, units: Sequence[Unit], offer: Offer | Indivisible, max_tokens: int | None) -> Division | None:
    """None if the trainer's batches are as good. Every rank must call it, and all raise ``Indivisible`` if one does."""
    gathered = ranks.gather(offer if isinstance(offer, Indivisible) else (offer, _measure(offer)))
    if refusal := next((each for each in gathered if isinstance(each, Indivisible)), None):
        raise refusal
    offers, measures = zip(*(each for each in gathered if isinstance(each, tuple)), strict=True)
    forms = {(each.form, each.shares_prefixes) for each in offers if each.items}
    if len(forms) != 1:
        raise Indivisible("its batches differ in form")
    sizes, costs, budgets = np.array(measures).T
    is_asked_for, max_tokens = max_tokens is not None, max_tokens or int(np.ceil(budgets.max()))
    plan = plan_step([item for each in offers for item in each.items], ranks.count, max_tokens, *forms.pop())
    saved_passes = len(offers[0].counts) - plan.costs.shape[1]
    gain = costs.max() - plan.costs.sum(axis=1).max() + saved_passes * _COST_OF_A_PASS * min(max_tokens, sizes.max())
    if sizes.max() <= max_tokens and gain <= 1e-3 * costs.max() and not (is_asked_for and saved_passes > 0):
        return None
    firsts = np.cumsum([0, *(len(each.items) for each in offers)]).tolist()
    passes = hand_out(plan, [each.items for each in offers], units, ranks)
    return Division(ranks, passes, max_tokens, plan.largest, firsts)


def _measure(offer: Offer) -> tuple[float, float, float]:
    """The size of a rank's largest batch, the cost of all of them, and the size of a pass that is known to fit."""
    if not offer.items:
        return 0.0, 0.0, 0.0
    costs = PassCosts(offer.items, offer.form, offer.shares_prefixes)
    batch_of = np.repeat(np.arange(len(offer.counts)), offer.counts)[costs.order]
    batches = [np.flatnonzero(batch_of == number) for number, count in enumerate(offer.counts) if count]
    size = max(map(costs.size, batches))
    budget = max(size, offer.budget or 0) if offer.shares_prefixes else offer.budget or size
    return size, sum(map(costs.cost, batches)), budget
