"""``mix``: several encoded datasets as one, by shares of tokens."""

import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from hf_packing.compat.datasets import set_format_like
from hf_packing.compat.nodes import stream_like, tree_of
from hf_packing.compat.stage import Traits
from hf_packing.core.errors import DataError, SetupError, check_choice, check_int, check_optional_int, printable
from hf_packing.executors.dataset.mixing import costs_of_rows, held_out_dataset, mixed_dataset
from hf_packing.executors.dispatch import caching_from, without_transform
from hf_packing.executors.holdout import hold_out
from hf_packing.executors.mixing import features_of_blend
from hf_packing.executors.sampling import SAMPLE_ROWS, Sample, cached_sample, stream_sample
from hf_packing.executors.stream.grouping import grouping_runners
from hf_packing.executors.stream.held_out import HeldOutJob
from hf_packing.executors.stream.mixing import CHUNK_ROWS, MixJob
from hf_packing.executors.stream.stage import stream_of
from hf_packing.planning.recipe import UNITS, Recipe, Shares, TestSize, caps_of, held_out_sizes, stages_of
from hf_packing.stored.description import mixture_in
from hf_packing.tables.mixing import Blend
from hf_packing.transforms.shuffle import shuffle

# One mixer draws from whole sources, so the shares and the passes do not depend on ranks and workers.
_ONE_MIXER = Traits(is_seeded=True, is_divisible=False)


def mix(
    sources: Mapping[str, Dataset | IterableDataset],
    shares: Shares | Literal["size"],
    total_tokens: int | None = None,
    seed: int = 0,
    *,
    by: str = "tokens",
    temperature: float = 1.0,
    max_passes: int | Mapping[str, int] | None = None,
    test_size: TestSize | None = None,
    **caching: Any,
) -> Dataset | IterableDataset | DatasetDict | IterableDatasetDict:
    """The rows of encoded datasets, in an order in which each source is always within one row of its share.

    A source that runs out starts again in another order. The column ``mixed_from`` names each row's source, and
    packs keep it. If any source is a stream, so is the result. A mixture of ``Dataset``s refers to their rows.

    Args:
        sources: Encoded datasets by name.
        shares: A weight for each source; they need not add up to 1. Or a schedule, such as
            ``{0: weights, 1_000_000: other_weights}``. Or ``"size"``, which weighs each ``Dataset`` by its tokens.
        total_tokens: Where the mixture ends. By default, it ends once every source has been seen whole.
        by: What shares and totals count: ``"tokens"`` or ``"trained_tokens"``.
        temperature: Each weight is raised to the power of ``1 / temperature``, so that above 1 they grow more even.
        max_passes: How often a source may be gone through, for all or by name. After that the others take its share.
        test_size: A fraction or a count of rows to hold out before any repeats, for all or by name. The result is
            then a dict of splits: ``"train"``, and ``"test_NAME"`` for each source. No example is on both sides.
        **caching: The caching options of ``Dataset.map``.

    >>> short = Dataset.from_dict({"input_ids": [[1]] * 4})
    >>> long = Dataset.from_dict({"input_ids": [[2, 2]] * 2})
    >>> list(mix({"short": short, "long": long}, {"short": 0.5, "long": 0.5})["input_ids"])
    [[1], [2, 2], [1], [1], [2, 2], [1]]
    """
    _check_sources(sources)
    check_choice("by", by, UNITS)
    cache, names = caching_from(caching), list(sources)
    total_tokens, seed = check_optional_int("total_tokens", total_tokens), check_int("seed", seed, minimum=0)
    parts = [without_transform(rows) if isinstance(rows, Dataset) else rows for rows in sources.values()]
    sizes = None if test_size is None else held_out_sizes(test_size, names)

    def recipe_for(weights: object) -> Recipe:
        starts, stages = stages_of(weights, names, temperature)
        unused = [name for name, *own in zip(names, *stages, strict=True) if not any(own)]
        if unused and total_tokens is None:
            raise SetupError(
                f"{unused} have a share of 0, and would never be seen: leave them out, or pass total_tokens"
            )
        return Recipe(names, starts, stages, total_tokens, caps_of(max_passes, names), by, seed)

    is_by_size = isinstance(shares, str) and shares == "size"
    if not all(isinstance(rows, Dataset) for rows in parts):
        if is_by_size:
            raise SetupError('shares="size" needs Datasets: for streams, give each source\'s size as its share')
        return _mix_streams(parts, recipe_for(shares), sizes)

    samples = [cached_sample(rows) for rows in parts]
    blend, weights, tests = _blend_of(names, samples), shares, {}
    features = features_of_blend(blend, samples)
    if sizes is not None:
        splits, (_, sides) = _test_splits(names, sizes), hold_out(parts, blend.ingredients, sizes, seed)
        for split, n in splits.items():
            tests[split] = held_out_dataset(
                parts[n].select(sides[n].test), blend.ingredients[n], blend, features, cache
            )
            set_format_like(tests[split], parts[0], set())
        parts = [rows.select(own.train) for rows, own in zip(parts, sides, strict=True)]
    if is_by_size:
        pairs = zip(parts, blend.ingredients, strict=True)
        weights = {each.name: max(1, int(costs_of_rows(rows, each, by).sum())) for rows, each in pairs}
    mixed = mixed_dataset(parts, blend, features, recipe_for(weights), cache)
    for note in (mixture_in(mixed.info.description) or {})["notes"]:
        warnings.warn(printable(note), stacklevel=2)
    return mixed if sizes is None else DatasetDict({"train": mixed, **tests})


def _mix_streams(
    parts: list[Dataset | IterableDataset], recipe: Recipe, sizes: list[float] | None
) -> IterableDataset | IterableDatasetDict:
    names, streams = recipe.names, [_as_stream(rows, recipe.seed) for rows in parts]

    def job() -> MixJob:
        samples = [_first_rows(name, rows) for name, rows in zip(names, streams, strict=True)]
        blend = _blend_of(names, samples)
        return MixJob(recipe, blend, features_of_blend(blend, samples), [sample.features for sample in samples])

    if sizes is None:
        return stream_of(streams, job, _ONE_MIXER)
    packed = [name for name, rows in zip(names, streams, strict=True) if grouping_runners(rows)]
    if packed:
        raise SetupError(f"{packed} are packed anew in each pass, so no row can be held out: mix first, and then pack")
    splits, whole = _test_splits(names, sizes), job()
    held_out, sides = hold_out(parts, whole.blend.ingredients, sizes, recipe.seed)
    train = MixJob(recipe, whole.blend, whole.features, whole.source_features, held_out)
    result = IterableDatasetDict(train=stream_of(streams, lambda: train, _ONE_MIXER))
    for split, n in splits.items():
        rows = parts[n]
        if isinstance(rows, Dataset):
            rows = rows.select(sides[n].test).with_format(None).to_iterable_dataset()
        test = stream_of([rows], partial(HeldOutJob, train, n, sides[n].identities), Traits(is_divisible=False))
        result[split] = stream_like(result["train"], tree_of(test))
    return result


def _blend_of(names: list[str], samples: list[Sample]) -> Blend:
    return Blend.of({name: sample.survey for name, sample in zip(names, samples, strict=True)})


def _check_sources(sources: object) -> None:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) and name for name in sources):
        raise SetupError('sources must be a dict of encoded datasets by name, such as {"web": web, "code": code}')
    for name, rows in sources.items():
        if not isinstance(rows, Dataset | IterableDataset):
            raise SetupError(f"the source {name!r} must be a Dataset or an IterableDataset, got {type(rows).__name__}")
        if isinstance(rows, Dataset) and not len(rows):
            raise SetupError(f"the source {name!r} is empty")


def _test_splits(names: list[str], sizes: list[float]) -> dict[str, int]:
    """The number of each test split's source. The Hub takes few characters in a name, and a folder may ignore case."""
    splits, users = {}, dict[str, str]()
    for number, name in enumerate(names):
        split = "test_" + re.sub(r"\W", "_", name)
        if sizes[number]:
            splits[split] = number
            other = users.setdefault(split.casefold(), name)
            if other != name:
                raise SetupError(f"the sources {other!r} and {name!r} would share the split {split!r}: rename one")
    return splits


def _first_rows(name: str, stream: IterableDataset) -> Sample:
    try:
        return stream_sample(stream, SAMPLE_ROWS)
    except DataError as error:
        raise DataError(f"in the source {name!r}: {error}") from error


def _as_stream(rows: Dataset | IterableDataset, seed: int) -> IterableDataset:
    if isinstance(rows, IterableDataset):
        return rows
    stream = rows.with_format(None).to_iterable_dataset()
    stream.info.description = rows.info.description
    return stream if len(rows) <= CHUNK_ROWS else shuffle(stream, seed)
