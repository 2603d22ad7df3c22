"""One function for all four dataset classes."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from hf_packing.core.errors import PackingError, SetupError
from hf_packing.executors.dataset.cache import Caching

AnyDataset = TypeVar("AnyDataset", Dataset, IterableDataset, DatasetDict, IterableDatasetDict)


def dispatch(
    dataset: Any,
    on_dataset: Callable[[Dataset, Caching], Dataset],
    on_stream: Callable[[IterableDataset], IterableDataset],
    options: dict[str, Any],
) -> Any:
    """``options`` are ``map``'s caching options. A stream has no cache, and ignores them."""
    caching = caching_from(options)
    if isinstance(dataset, Dataset):
        return on_dataset(without_transform(dataset), caching)
    if isinstance(dataset, IterableDataset):
        return on_stream(dataset)
    if not isinstance(dataset, DatasetDict | IterableDatasetDict):
        raise SetupError(f"expected a Dataset, an IterableDataset or a dict of them, got {type(dataset).__name__}")
    if caching.cache_file_name or caching.new_fingerprint:
        raise SetupError("splits cannot share a cache file or a fingerprint; pass cache_file_names={split: path}")
    results = type(dataset)()
    for split, part in dataset.items():
        own = replace(caching, cache_file_name=(options.get("cache_file_names") or {}).get(split))
        try:
            results[split] = dispatch(part, on_dataset, on_stream, vars(own))
        except PackingError as error:
            raise type(error)(f"in split {split!r}: {error}") from error
    return results


def caching_from(options: dict[str, Any]) -> Caching:
    known = [field.name for field in fields(Caching)]
    unknown = options.keys() - {*known, "cache_file_names"}
    if unknown:
        raise TypeError(f"unexpected keyword arguments {sorted(unknown)}; the caching options are {known}")
    return Caching(**{name: options[name] for name in known if name in options})


def without_transform(dataset: Dataset) -> Dataset:
    """``with_transform`` changes rows as they are read. Like ``map``, work on what it gives."""
    if dataset.format["type"] != "custom":
        return dataset
    return dataset.map(dict, batched=True, remove_columns=dataset.column_names).with_format(None)
