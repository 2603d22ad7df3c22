"""The state of a stream's stage, of a sampler, and of a trainer's data."""

import json
import re
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from hf_packing.core.errors import DataError, SetupError
from hf_packing.stored.migrations import FORMAT_VERSION, Stored, changed_options, known_and_unknown, upgraded
from hf_packing.stored.record import Record

#: The fields of a stage's state that its job fills in. Saved, they are strings, which ``datasets`` never copies.
CHECKPOINT_FIELDS = ("position", "books", "ready", "carry")
_PROGRESS_FIELDS = ("windows", "ended", "numbers", "waits")
#: For each stretch of an epoch that ran on one number of ranks: that number, and the steps taken.
Parts = list[tuple[int, int]]
#: In a reader's place whose state was left out.
REPLAYS = "replays"
#: In a trainer's place: digests of what was read from the stream's sources.
SOURCES = "sources"
#: The settings of a trainer's data that are digests of the rows of its ``Dataset``.
FIRST_ROWS, ALL_ROWS = "first rows", "all rows"
#: The settings that say who saved it. With tensor parallelism, several processes are one rank.
RANKS, PROCESSES = "number of ranks", "processes"
_OTHER_ROWS = (
    "other rows, or the same in another order. Restore the data and its seed, "
    "and if a template prints the date, give it the first run's date="
)
_SAMPLER_FIELDS = ("format_version", "planner_version", "options", "epoch", "yielded")


def new_stage_state(options: Stored) -> Stored:
    checkpoint = dict.fromkeys(CHECKPOINT_FIELDS)
    return {"format_version": FORMAT_VERSION, "options": json.dumps(options), "emitted": 0, **checkpoint}


def resume_stage_state(state: Stored, options: Stored, defaults: Stored) -> None:
    """Bring a loaded state up to date, in place. Raises ``SetupError`` if it was saved with other options."""
    state.update(upgraded(state, "stream state"))
    saved, current = json.loads(state["options"]), json.loads(json.dumps(options))
    if state["position"] is None:  # nothing has been read, and a DataLoader worker learns its shard only when it starts
        saved = current | saved | {name: current[name] for name in ("shards", "shard_orders")}
    defaults = json.loads(json.dumps(defaults)) | {"shard_orders": current["shard_orders"]}
    changes = changed_options(saved, current, defaults)
    if "shards" in changes:
        then, now = _part(saved["shards"]), _part(current["shards"])
        raise SetupError(
            f"this state was saved for {then} of the shards, and is now given {now}: "
            "resume with the same number of ranks and of DataLoader workers, each from its own state"
        )
    if "shard_orders" in changes:
        raise SetupError("this state was saved from a stream whose shards were shuffled with another seed")
    if changes:
        listed = ", ".join(f"{name}={value!r} (now {current[name]!r})" for name, value in changes.items())
        raise SetupError(f"this state was saved with other options: {listed}")
    state["options"] = json.dumps(saved | current)


def _part(shards: list[int]) -> str:
    parts = [f"part {index + 1} of {count}" for count, index in zip(shards[::2], shards[1::2], strict=True)]
    return ", within ".join(reversed(parts)) or "all"


@dataclass
class Progress:
    """How far a packed or bucketed stream has come. It is the ``books`` of a checkpoint."""

    record: Record
    windows: int = 0
    ended: bool = False
    #: For each carried example: its row in the stream, and the windows that it has waited.
    numbers: list[int] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    unknown: Stored = field(default_factory=dict)

    def to_json(self) -> str:
        own = {name: getattr(self, name) for name in _PROGRESS_FIELDS}
        return json.dumps({"record": self.record.to_dict(), "totals": self.record.ledger.totals, **own, **self.unknown})

    @classmethod
    def from_json(cls, text: str) -> "Progress":
        stored = json.loads(text)
        record = Record.from_dict(stored.pop("record"))
        record.ledger.totals = Counter(stored.pop("totals"))
        known, unknown = known_and_unknown(stored, _PROGRESS_FIELDS)
        return cls(record, **known, unknown=unknown)


def sampler_state(options: Stored, planner_version: int, epoch: int, parts: Parts, unknown: Stored) -> Stored:
    """An epoch of several parts has lists for ``num_replicas`` and ``yielded``, which an earlier release refuses."""
    ranks, steps = parts[0] if len(parts) == 1 else map(list, zip(*parts, strict=True))
    values = (FORMAT_VERSION, planner_version, {**options, "num_replicas": ranks}, epoch, steps)
    return dict(zip(_SAMPLER_FIELDS, values, strict=True)) | unknown


def read_sampler_state(
    state: Stored, options: Stored, defaults: Stored, planner_version: int
) -> tuple[int, Parts, Stored]:
    """The epoch, its parts so far, and the unknown fields. Raises unless the epoch would be planned again as it was."""
    known, unknown = known_and_unknown(upgraded(state, "sampler state"), _SAMPLER_FIELDS)
    if known["planner_version"] != planner_version:
        raise DataError(
            f"this sampler state was planned by planner version {known['planner_version']!r}, "
            f"and this release of hf_packing has version {planner_version}: upgrade hf_packing"
        )
    changes = changed_options(known["options"], options, defaults)
    if changes:
        raise SetupError(f"this state was saved with other {', '.join(changes)}")
    ranks, steps = known["options"].get("num_replicas", 1), known["yielded"]
    parts = list(zip(ranks, steps, strict=True)) if isinstance(ranks, list) else [(ranks, steps)]
    return known["epoch"], parts, unknown


def feed_state_name(process: int | str) -> str:
    """Of the file in a trainer's checkpoint."""
    return f"hf_packing_data_{process}.json"


def feed_states_in(folder: Path) -> set[int]:
    """The processes whose file is there."""
    found = (re.fullmatch(feed_state_name(r"(\d+)"), path.name) for path in folder.glob(feed_state_name("*")))
    return {int(match[1]) for match in found if match}


def feed_state(settings: Stored, position: Stored | None, counts: Counter[str]) -> Stored:
    return {"format_version": FORMAT_VERSION, "settings": settings, "position": position, "counts": counts}


def write_feed_state(path: Path, text: str, is_uploaded: bool) -> None:
    """A stream's position holds the rows that it has read ahead, and those must not leave with the model."""
    public = _without_tokens(json.loads(text)) if is_uploaded else None
    if public is not None and public["position"] is not None:
        aside = _aside(path)
        aside.parent.mkdir(parents=True, exist_ok=True)
        aside.write_text(text, encoding="utf-8")
        for other in aside.parent.parent.iterdir():
            if not path.parent.with_name(other.name).exists():  # its checkpoint has been rotated out
                shutil.rmtree(other, ignore_errors=True)
    path.write_text(text if public is None else json.dumps(public), encoding="utf-8")


def load_feed_state(path: Path) -> Stored:
    """The whole one beside the checkpoint, if that is there and is of the same run."""
    stored: Stored = json.loads(path.read_text(encoding="utf-8"))
    whole: Stored = json.loads(_aside(path).read_text(encoding="utf-8")) if _aside(path).exists() else stored
    return whole if _without_tokens(whole) == stored else stored


def _aside(path: Path) -> Path:
    """``Trainer`` uploads nothing whose name begins with an underscore."""
    return path.parent.parent / "_hf_packing" / path.parent.name / path.name


def _without_tokens(state: Stored) -> Stored:
    """A feed's state in which each reader has only its count of rows, so that a resume reads up to there again."""
    if state["position"] is None:
        return state
    places = [
        place and {**place, "state": None, "skip": place["row"], REPLAYS: True} for place in state["position"]["places"]
    ]
    return {**state, "position": {**state["position"], "places": places}}


def changed_setting(saved: Stored, settings: Stored) -> str | None:
    """The first setting of a feed that differs, in words."""
    for name, value in changed_options(saved, settings, settings).items():
        is_digest = name in (FIRST_ROWS, ALL_ROWS)
        return _OTHER_ROWS if is_digest else f"another value for {name!r}: {value!r} (now {settings[name]!r})"
    return None
