"""Sending each item of a step to the rank whose pass it is in."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from hf_packing.planning.step_costs import Item
from hf_packing.planning.steps import StepPlan
from hf_packing.training.feeds.ranks import Ranks

_T = TypeVar("_T")


class Share(NamedTuple, Generic[_T]):
    """What one pass computes."""

    #: Among the items of all ranks.
    numbers: list[int]
    contents: list[_T]
    #: It only keeps its rank in step, on the step's smallest item, which another pass trains.
    is_idle: bool


def hand_out(plan: StepPlan, items: Sequence[Sequence[Item]], own: Sequence[_T], ranks: Ranks) -> list[Share[_T]]:
    """This rank's passes. ``items`` are each rank's, and ``own`` is what this one's stand for. All must call it."""
    tokens = [sum(map(len, item.sequences)) for of_rank in items for item in of_rank]
    smallest, held = tokens.index(min(tokens)), dict(enumerate(own, sum(map(len, items[: ranks.rank]))))
    chosen = [[numbers.tolist() or [smallest] for numbers in passes] for passes in plan.passes]
    parcels = [
        {number: held[number] for numbers in passes for number in numbers if number in held} for passes in chosen
    ]
    received = {number: each for parcel in ranks.exchange(parcels) for number, each in parcel.items()}
    return [
        Share(numbers, [received[number] for number in numbers], is_idle=not len(planned))
        for numbers, planned in zip(chosen[ranks.rank], plan.passes[ranks.rank], strict=True)
    ]
