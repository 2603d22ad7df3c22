"""``load_packed``: load packed data together with its record."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset, config, load_dataset, load_from_disk

from hf_packing.hub.manifest import read_entries, record_in
from hf_packing.record import with_record
from hf_packing.reporting.collect import rows_checksum


def load_packed(
    path: str | os.PathLike[str], name: str | None = None, *, split: str | None = None, **options: Any
) -> Any:
    """``load_dataset`` for a repository or a folder, keeping what ``report`` and ``check_tokenizer`` need.

    It also opens a folder from ``save_to_disk``.
    """
    if is_saved_dataset(path):
        saved = load_from_disk(os.fspath(path))
        return saved[split] if split and isinstance(saved, Mapping) else saved
    # A folder may have the name of a loader, such as "parquet".
    loaded = load_dataset(
        os.path.abspath(path) if os.path.isdir(path) else os.fspath(path), name, split=split, **options
    )
    entries = read_entries(path, options.get("revision"), options.get("token"))
    for split_name, dataset in (loaded if isinstance(loaded, Mapping) else {split: loaded}).items():
        entry = entries.get(dataset.info.config_name or "default", {}).get(str(split_name))
        record = entry and record_in(entry)
        # A plain push may have replaced the data since, and then the manifest describes other rows.
        if record and isinstance(dataset, Dataset) and entry and rows_checksum(dataset) != entry["checksum"]:
            continue
        dataset.info.description = with_record(dataset.info.description, record or None)
    return loaded


def is_saved_dataset(path: str | os.PathLike[str]) -> bool:
    return any(
        Path(path, name).is_file() for name in (config.DATASET_STATE_JSON_FILENAME, config.DATASETDICT_JSON_FILENAME)
    )
