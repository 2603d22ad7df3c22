"""Gives the four dataset classes their ``.encode``, ``.pack`` and ``.bucket``."""

import warnings

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from hf_packing.compat.stream_methods import mend_stream_methods
from hf_packing.transforms.bucket import bucket
from hf_packing.transforms.encode import encode
from hf_packing.transforms.pack import pack


def add_methods() -> None:
    """A subclass would not do: ``map`` returns the base class."""
    mend_stream_methods()
    for owner in (Dataset, DatasetDict, IterableDataset, IterableDatasetDict):
        for function in (encode, pack, bucket):
            name = function.__name__
            present = getattr(owner, name, None)
            if present is None or getattr(present, "__module__", None) == function.__module__:
                setattr(owner, name, function)
            else:
                warnings.warn(f"{owner.__name__}.{name} exists already and is left alone; use hp.{name}", stacklevel=2)
