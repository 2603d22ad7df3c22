"""Which source gives the next row of a mixture.

Of the sources that are not ahead of their share, it is the one whose next row would be due first. This is the rule of
fair queueing, and it keeps every source within the longest row of its share, however many sources there are.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from heapq import heapify, heappop, heappush
from typing import Any, Protocol

from hf_packing.core.errors import DataError
from hf_packing.planning.recipe import Recipe


class Supply(Protocol):
    """The rows of one source, a chunk at a time."""

    #: The tokens of each row in the chunk, and how many of those rows have been taken.
    costs: list[int]
    used: int

    def refill(self, pass_number: int) -> bool:
        """Go on to the next chunk of this pass. Returns False at the pass's end."""


@dataclass
class MixState:
    """How far a mixture has come. Every list has an entry for each source."""

    taken: list[int]
    #: The passes that have ended, and the tokens in the first once it has.
    passes: list[int]
    sizes: list[int | None]
    #: The tokens that each source should have given when the mixture had ``since`` tokens. Shares changed there.
    due: list[float]
    since: int
    notes: list[str]

    @classmethod
    def at_start(cls, sizes: list[int | None]) -> "MixState":
        count = len(sizes)
        return cls([0] * count, [0] * count, sizes, [0.0] * count, 0, [])


class Mixer:
    """Draws the rows of a recipe, and keeps ``state`` up to date."""

    def __init__(self, recipe: Recipe, state: MixState) -> None:
        self.recipe = recipe
        self.state = state

    def rounds(self, supplies: Sequence[Supply]) -> Iterator[None]:
        """Refills the supplies, and pauses whenever ``draw`` can run. It ends with the mixture."""
        while not self._is_done():
            empty = [source for source in self._shares() if supplies[source].used == len(supplies[source].costs)]
            if not empty:
                yield
            elif not supplies[empty[0]].refill(self.state.passes[empty[0]]):
                self._end_pass(empty[0])
        total = sum(self.state.taken)
        if self.recipe.total_tokens and total < self.recipe.total_tokens:
            self._note(f"The mixture has only {total:,} of total_tokens={self.recipe.total_tokens:,}.")

    def draw(self, supplies: Sequence[Supply]) -> list[int]:
        """The source of each next row, until a supply is empty or the shares change."""
        taken, due, since, shares = self.state.taken, self.state.due, self.state.since, self._shares()
        next_stage = next((start for start in self.recipe.starts if start > since), math.inf)
        total, stop = sum(taken), min(next_stage, self.recipe.total_tokens or math.inf)
        # Both heaps are in the mixture's tokens: from when a source is not ahead, and when its next row is due.
        ahead = [(since + (taken[source] - due[source]) / share, source) for source, share in shares.items()]
        heapify(ahead)
        behind: list[tuple[float, int]] = []
        picks = []
        while total < stop:
            while ahead and (ahead[0][0] <= total or not behind):
                level_at, source = heappop(ahead)
                heappush(behind, (level_at + supplies[source].costs[supplies[source].used] / shares[source], source))
            source = heappop(behind)[1]
            supply = supplies[source]
            cost = supply.costs[supply.used]
            picks.append(source)
            supply.used += 1
            taken[source] += cost
            total += cost
            if supply.used == len(supply.costs):
                break
            heappush(ahead, (since + (taken[source] - due[source]) / shares[source], source))
        for start in self.recipe.starts:
            if since < start <= total:
                self._change_shares_at(start)
        return picks

    def account(self) -> dict[str, Any]:
        """What a report says of the mixture, beyond what its rows show."""
        state, asked = self.state, self.recipe.asked_shares(sum(self.state.taken))
        passes = [taken / size if size else None for taken, size in zip(state.taken, state.sizes, strict=True)]
        sources = {name: {"asked_share": asked[i], "passes": passes[i]} for i, name in enumerate(self.recipe.names)}
        has_schedule = len(self.recipe.starts) > 1
        return {"by": self.recipe.by, "has_schedule": has_schedule, "sources": sources, "notes": list(state.notes)}

    def saved(self) -> dict[str, Any]:
        return asdict(self.state)

    def _stage(self) -> int:
        return bisect_right(self.recipe.starts, self.state.since) - 1

    def _is_spent(self, source: int) -> bool:
        return self.state.passes[source] == self.recipe.max_passes[source]

    def _shares(self) -> dict[int, float]:
        """Those of the sources that are drawn from now."""
        asked = self.recipe.shares[self._stage()]
        shares = {source: share for source, share in enumerate(asked) if share and not self._is_spent(source)}
        total = sum(shares.values())
        return {source: share / total for source, share in shares.items()}

    def _is_done(self) -> bool:
        if not self._shares():
            return True
        if self.recipe.total_tokens:
            return sum(self.state.taken) >= self.recipe.total_tokens
        to_come = self.recipe.shares[self._stage() :]
        unseen = [source for source, passes in enumerate(self.state.passes) if not passes]
        return not any(shares[source] for shares in to_come for source in unseen)

    def _end_pass(self, source: int) -> None:
        state, name = self.state, self.recipe.names[source]
        if not state.taken[source]:
            raise DataError(f"the source {name!r} has no {self.recipe.by}: it is empty, or all its rows failed")
        if state.passes[source] + 1 == self.recipe.max_passes[source]:
            self._change_shares_at(sum(state.taken))
        state.sizes[source] = state.sizes[source] or state.taken[source]
        state.passes[source] += 1
        if self._is_spent(source) and not self._is_done():
            self._note(
                f"{name!r} reached max_passes after {state.since:,} {self.recipe.by}; the others took its share."
            )

    def _change_shares_at(self, total: int) -> None:
        for source, share in self._shares().items():
            self.state.due[source] += share * (total - self.state.since)
        self.state.since = total

    def _note(self, text: str) -> None:
        if text not in self.state.notes:
            self.state.notes.append(text)
