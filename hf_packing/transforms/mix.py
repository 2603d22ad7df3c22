"""``mix``: several encoded datasets as one, by shares of tokens."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

from datasets import Dataset, IterableDataset

from hf_packing.compat.stage import Traits
from hf_packing.core.errors import DataError, SetupError, check_choice, check_int, check_optional_int, printable
from hf_packing.executors.dataset.mixing import costs_of_rows, mixed_dataset
from hf_packing.executors.dispatch import caching_from, without_transform
from hf_packing.executors.mixing import features_of_blend
from hf_packing.executors.sampling import SAMPLE_ROWS, Sample, cached_sample, stream_sample
from hf_packing.executors.stream.mixing import CHUNK_ROWS, MixJob
from hf_packing.executors.stream.stage import stream_of
from hf_packing.planning.recipe import UNITS, Recipe, Shares, caps_of, stages_of
from hf_packing.stored.description import mixture_in
from hf_packing.tables.mixing import Blend
from hf_packing.transforms.shuffle import shuffle


def mix(
    sources: Mapping[str, Dataset | IterableDataset],
    shares: Shares | Literal["size"],
    total_tokens: int | None = None,
    seed: int = 0,
    *,
    by: str = "tokens",
    temperature: float = 1.0,
    max_passes: int | Mapping[str, int] | None = None,
    **caching: Any,
) -> Dataset | IterableDataset:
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

    def recipe_for(weights: object) -> Recipe:
        starts, stages = stages_of(weights, names, temperature)
        unused = [name for name, *own in zip(names, *stages, strict=True) if not any(own)]
        if unused and total_tokens is None:
            raise SetupError(
                f"{unused} have a share of 0, and would never be seen: leave them out, or pass total_tokens"
            )
        return Recipe(names, starts, stages, total_tokens, caps_of(max_passes, names), by, seed)

    def blend_of(samples: list[Sample]) -> Blend:
        return Blend.of({name: sample.survey for name, sample in zip(names, samples, strict=True)})

    is_by_size = isinstance(shares, str) and shares == "size"
    if all(isinstance(rows, Dataset) for rows in parts):
        samples = [cached_sample(rows) for rows in parts]
        blend, weights = blend_of(samples), shares
        if is_by_size:
            pairs = zip(parts, blend.ingredients, strict=True)
            weights = {each.name: max(1, int(costs_of_rows(rows, each, by).sum())) for rows, each in pairs}
        mixed = mixed_dataset(parts, blend, features_of_blend(blend, samples), recipe_for(weights), cache)
        for note in (mixture_in(mixed.info.description) or {})["notes"]:
            warnings.warn(printable(note), stacklevel=2)
        return mixed

    if is_by_size:
        raise SetupError('shares="size" needs Datasets: for streams, give each source\'s size as its share')
    recipe, streams = recipe_for(shares), [_as_stream(rows, seed) for rows in parts]

    def job() -> MixJob:
        samples = [_first_rows(name, rows) for name, rows in zip(names, streams, strict=True)]
        blend = blend_of(samples)
        return MixJob(recipe, blend, features_of_blend(blend, samples), [sample.features for sample in samples])

    # One reader draws from whole sources, so the shares and the passes do not depend on ranks and workers.
    return stream_of(streams, job, Traits(is_seeded=True, is_divisible=False))


def warn_of_lost_schedule(rows: Dataset, step: str, cure: str) -> None:
    if (mixture_in(rows.info.description) or {}).get("has_schedule"):
        message = f"{step} puts all rows of this mixture in a new order, which undoes its schedule: {cure}"
        warnings.warn(message, stacklevel=2)


def _check_sources(sources: object) -> None:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) and name for name in sources):
        raise SetupError('sources must be a dict of encoded datasets by name, such as {"web": web, "code": code}')
    for name, rows in sources.items():
        if not isinstance(rows, Dataset | IterableDataset):
            raise SetupError(f"the source {name!r} must be a Dataset or an IterableDataset, got {type(rows).__name__}")
        if isinstance(rows, Dataset) and not len(rows):
            raise SetupError(f"the source {name!r} is empty")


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
