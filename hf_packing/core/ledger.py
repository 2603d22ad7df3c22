"""The one running account: of the rows that were read, of what was lost, and of what was written."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_packing.core import columns
from hf_packing.core.errors import DataError, DataLossWarning, printable
from hf_packing.core.ragged import Ints

ROWS_SHOWN = 5
# Reasons may quote a row, so their number is capped to keep checkpoints small.
_MAX_REASONS = 50
_MAX_LINES = 20
_MAX_NAME = 80
_OTHER = "other reasons"
_OTHER_LINES = f"{columns.UNREADABLE}: other lines"
_HINTS = {
    columns.TOO_LONG: 'To keep long rows, raise the limit, or pass overflow="truncate" or "split" where it is set.',
    columns.CUTS_IMAGES: 'To keep long chats with images, raise the limit or give the template overflow="split_turns".',
    columns.LAST_BATCH: "To keep short batches, leave out drop_last.",
    columns.DROPS_CALLS: "To keep rows with tool calls, pass a chat_template that shows them.",
    columns.DROPS_RESULTS: "To keep rows with tool results, pass a chat_template that shows them.",
}


@dataclass
class Ledger:
    """Counts that add up over blocks, windows and workers. A ``Report`` is made from one."""

    rows: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    dropped_rows: dict[str, list[int]] = field(default_factory=dict)
    truncated_tokens: int = 0
    rows_with_markers: int = 0
    stamps: list[str] = field(default_factory=list)
    #: Columns and keys that never reached the ids.
    ignored: list[str] = field(default_factory=list)
    stripped_reasoning: int = 0
    added_stop_tokens: int = 0
    #: For each source of a mixture, its tokens in the rows that were read and in those that were kept.
    mixed_tokens: dict[str, list[int]] = field(default_factory=dict)
    #: The figures of the rows that were written, as ``tables/measure.py`` names them.
    totals: Counter[str] = field(default_factory=Counter)
    #: How many of their examples have each length, and the tokens in the longest row.
    lengths: Counter[int] = field(default_factory=Counter)
    longest_row: int = 0

    def of_input(self) -> dict[str, Any]:
        """The fields that the written rows do not show, and that a record must therefore keep."""
        return {name: value for name, value in vars(self).items() if name not in ("totals", "lengths", "longest_row")}

    def drop(self, reason: str, numbers: Ints) -> None:
        """Count the rows with these numbers as dropped."""
        if len(numbers):
            self._count(reason, len(numbers), np.unique(numbers)[:ROWS_SHOWN].tolist())

    def merge(self, other: "Ledger") -> None:
        self.rows += other.rows
        self.truncated_tokens += other.truncated_tokens
        self.rows_with_markers += other.rows_with_markers
        self.stripped_reasoning += other.stripped_reasoning
        self.added_stop_tokens += other.added_stop_tokens
        self.totals.update(other.totals)
        self.lengths.update(other.lengths)
        self.longest_row = max(self.longest_row, other.longest_row)
        self.add_stamps(other.stamps)
        self.add_shares(*({name: both[side] for name, both in other.mixed_tokens.items()} for side in (0, 1)))
        self.add_ignored(other.ignored)
        for reason, count in other.dropped.items():
            self._count(reason, count, other.dropped_rows[reason])

    def add_stamps(self, stamps: Sequence[str]) -> None:
        self.stamps = sorted({*self.stamps, *stamps})[:_MAX_REASONS]

    def add_shares(self, read: Mapping[str, int], kept: Mapping[str, int]) -> None:
        for name, tokens in read.items():
            before = self.mixed_tokens.get(name, [0, 0])
            self.mixed_tokens[name] = [before[0] + tokens, before[1] + kept.get(name, 0)]

    def skew(self) -> str:
        """A sentence on how the losses have changed a mixture's shares, or nothing if they have not."""
        read, kept = (max(1, sum(both[side] for both in self.mixed_tokens.values())) for side in (0, 1))
        shares = {name: (f"{old / read:.1%}", f"{new / kept:.1%}") for name, (old, new) in self.mixed_tokens.items()}
        changes = [f"{printable(name)} from {old} to {new}" for name, (old, new) in shares.items() if old != new]
        if not changes:
            return ""
        return (
            f"That changes the mixture's shares of tokens: {', '.join(changes)}. To keep the shares, give the "
            "templates the max_length, so that long rows are dealt with before hp.mix. "
        )

    def add_ignored(self, names: Iterable[str]) -> None:
        self.ignored = sorted({*self.ignored, *(name[:_MAX_NAME] for name in names)})[:_MAX_REASONS]

    def _count(self, reason: str, count: int, first_rows: list[int]) -> None:
        # Each of these names its own line, and they must not crowd out the other reasons.
        if reason not in self.dropped and reason.startswith(columns.UNREADABLE):
            is_one_too_many = sum(known.startswith(columns.UNREADABLE) for known in self.dropped) >= _MAX_LINES
            reason = _OTHER_LINES if is_one_too_many else reason
        if reason not in self.dropped and len(self.dropped) >= _MAX_REASONS:
            reason = _OTHER
        self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.dropped_rows[reason] = sorted({*self.dropped_rows.get(reason, []), *first_rows})[:ROWS_SHOWN]

    def reasons(self) -> str:
        by_count = sorted(self.dropped.items(), key=lambda item: -item[1])
        return "; ".join(f"{printable(reason)}: {count:,}" for reason, count in by_count)

    def hints(self) -> str:
        hints = [hint for reason, hint in _HINTS.items() if reason in self.dropped]
        over_limits = {reason for reason in self.dropped if reason.startswith(f"{columns.OVER_LIMIT} ")}
        if over_limits:
            hints.append("To keep a row that is over a limit by itself, raise that limit.")
        if self.dropped.keys() - _HINTS.keys() - over_limits:
            hints.append("To keep a row that failed, mend it: a template with strict=True stops at the first.")
        return " ".join(hints)

    def nothing_left(self) -> DataError:
        if not self.dropped:
            return DataError(f"the {self.truncated_tokens:,} tokens do not fill one pack: leave out drop_last")
        is_unencoded = set(self.dropped) == {columns.EMPTY}
        hint = "Encode the rows first, with .map(template)." if is_unencoded else self.hints()
        return DataError(f"all {self.rows:,} rows were dropped ({self.reasons()}). {hint}")

    def warn(self, so_far: bool = False) -> bool:
        """Give one warning if anything was lost, and say whether it did."""
        losses = []
        if self.dropped:
            count = sum(self.dropped.values())
            # A row may hold several examples, and each that is lost counts.
            what = f"{count:,} of" if count <= self.rows else f"{count:,} examples from"
            losses.append(f"dropped {what} {self.rows:,} rows ({self.reasons()})")
        if self.truncated_tokens:
            losses.append(f"cut {self.truncated_tokens:,} tokens from long rows or a short last pack")
        if losses:
            hints = self.hints() or 'To keep them, raise the limit or pass overflow="split".'
            when = " so far" if so_far else ""
            message = f"hf_packing {' and '.join(losses)}{when}. {hints} {self.skew()}hp.report gives the details."
            warnings.warn(message, DataLossWarning, stacklevel=2)
        return bool(losses)
