"""Mixing streams. The checkpoint is the mixer's state and each source's place before its chunk, which is read again."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset

from hf_packing.compat.nodes import reseeded, runners_under, tree_of, with_shuffled_shards
from hf_packing.compat.stage import Node
from hf_packing.core.columns import KEPT_BY_NAME, READ_BY_NAME
from hf_packing.core.errors import DataError, printable
from hf_packing.executors.mixing import interleaved, order_for_pass
from hf_packing.executors.sampling import MAX_LEADING_FAILURES
from hf_packing.executors.stream.convert import as_batch, other_columns
from hf_packing.executors.stream.reader import Reader, as_text
from hf_packing.executors.stream.stage import Checkpoint, Context, Job, JobRunner, Steps, position_in
from hf_packing.planning.mixing import Mixer, MixState
from hf_packing.planning.recipe import Recipe
from hf_packing.stored.migrations import Stored
from hf_packing.tables.lists import no_rows
from hf_packing.tables.mixing import Blend
from hf_packing.tables.source import Source

CHUNK_ROWS = 1000
# Epochs and passes of `repeat` shift the seeds too, and a source's passes must not coincide with those.
_SEEDS_PER_PASS = 2**10


class MixJob(Job):
    """``source_features`` are those of the inputs, as declared or as their first rows show them."""

    def __init__(self, recipe: Recipe, blend: Blend, features: Features, source_features: Sequence[Features]) -> None:
        super().__init__(features, {"transform": "mix", **asdict(recipe)}, declared=blend.declared)
        self.recipe = recipe
        self.blend = blend
        self.source_features = source_features
        self.schema = features.arrow_schema
        self.warned: set[str] = set()

    def new_mixer(self) -> Mixer:
        return Mixer(self.recipe, MixState.at_start([None] * len(self.recipe.names)))

    def steps(self, context: Context, checkpoint: Checkpoint | None) -> Steps:
        saved = position_in(checkpoint)
        mixer = Mixer(self.recipe, MixState(**saved["mixer"])) if saved else self.new_mixer()
        with ExitStack() as stack:
            supplies = [
                stack.enter_context(closing(_Supply(self, number, node, context.seeds)))
                for number, node in enumerate(context.inputs)
            ]
            for supply, state in zip(supplies, saved["sources"] if saved else (), strict=False):
                supply.resume(state)

            def position() -> str:
                return as_text({"mixer": mixer.saved(), "sources": [supply.saved() for supply in supplies]})

            for _ in mixer.rounds(supplies):
                before, firsts = position(), [supply.used for supply in supplies]
                picks = mixer.draw(supplies)
                table = self._drawn(supplies, firsts, picks)
                yield table, {"position": before, "books": self._books(mixer)}
            yield pa.Table.from_batches([], self.schema), {"position": position(), "books": self._books(mixer)}

    def _drawn(self, supplies: "list[_Supply]", firsts: list[int], picks: list[int]) -> pa.Table:
        """The rows that were picked since the supplies had given ``firsts`` rows."""
        batches: list[pa.RecordBatch] = []
        rows = []
        for supply, first in zip(supplies, firsts, strict=True):
            if supply.used > first:
                rows.append(sum(map(len, batches)) + supply.order[first : supply.used])
                batches.append(supply.batch)
        return Source(batches).whole_rows(self.schema, np.concatenate(rows)[interleaved(picks)])

    def _books(self, mixer: Mixer) -> str:
        for note in mixer.state.notes:
            self.warn(note)
        return json.dumps(mixer.account() | {"ignored": self.blend.ignored})

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(printable(message), stacklevel=2)


class _Supply:
    """The rows of one source. Each chunk is permuted, and in a later pass so are the shards."""

    def __init__(self, job: MixJob, number: int, node: Node, seeds: tuple[int, ...]) -> None:
        self._job, self._node, self._seed = job, node, (job.recipe.seed, number, *seeds)
        self._ingredient, self._features = job.blend.ingredients[number], job.source_features[number]
        self._reader: Reader | None = None
        self._pass = self._rows_without_tokens = 0
        #: The chunk, and the order in which its rows are drawn.
        self.batch, self.order = no_rows(job.schema), np.zeros(0, np.int64)
        self.costs: list[int] = []
        self.used = 0

    def refill(self, pass_number: int) -> bool:
        reader = self._reader or self._open(pass_number, None)
        first_row, chunk = reader.row, reader.read(CHUNK_ROWS)
        self.costs, self.used = [], 0
        if not len(chunk):
            self.close()
            return False
        self._refuse_late_columns(other_columns(chunk, set(self._features)))
        batch, ingredient = as_batch(chunk, self._features, self._features), self._ingredient
        costs = ingredient.costs(batch, self._job.recipe.by, np.arange(first_row, first_row + len(chunk)))
        self._rows_without_tokens = 0 if costs.any() else self._rows_without_tokens + len(chunk)
        if self._rows_without_tokens >= MAX_LEADING_FAILURES:
            raise DataError(f"{MAX_LEADING_FAILURES:,} rows in a row of the source {ingredient.name!r} have no tokens")
        self.order = order_for_pass(costs, pass_number, (first_row, pass_number, *self._seed))
        columns = [ingredient.column(batch, field.name, field.type) for field in self._job.schema]
        self.batch = pa.RecordBatch.from_arrays(columns, schema=self._job.schema)
        self.costs = costs[self.order].tolist()
        return True

    def saved(self) -> Stored | None:
        """None between two passes."""
        if self._reader is None:
            return None
        return {"pass": self._pass, "place": self._reader.place_before_read(), "used": self.used}

    def resume(self, saved: Stored | None) -> None:
        if saved is not None:
            self._open(saved["pass"], saved["place"])
            self.refill(saved["pass"])
            self.used = saved["used"]
            if self.used > len(self.costs):
                raise DataError(f"the source {self._ingredient.name!r} has changed since the state was saved")

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def _open(self, pass_number: int, place: Stored | None) -> Reader:
        node = self._node
        if pass_number:
            node = reseeded(with_shuffled_shards(node, (pass_number, *self._seed)), pass_number * _SEEDS_PER_PASS)
        self._pass, self._reader = pass_number, Reader(node, place, needs_same_rows=True)
        return self._reader

    def _refuse_late_columns(self, types: dict[str, pa.DataType | None]) -> None:
        """The first rows have fixed the mixture's columns."""
        name, needed = self._ingredient.name, sorted(types.keys() & {*READ_BY_NAME, *KEPT_BY_NAME})
        if needed:
            raise DataError(f"{needed} appear only after the first rows of {name!r}: declare that stream's features")
        if types:
            self._job.warn(f"hp.mix leaves out {list(types)}, which appear only after the first rows of {name!r}")


def mixture_of(stream: IterableDataset) -> Stored | None:
    """The account of the stream's mixture, as far as it has been read in this process."""
    for runner in runners_under(tree_of(stream)):
        if isinstance(runner, JobRunner) and isinstance(runner.job, MixJob):
            books = runner.latest and runner.latest["books"]
            return json.loads(books) if books else runner.job.new_mixer().account()
    return None
