"""Writing an output folder whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hf_packing.errors import SetupError
from hf_packing.hub.load import is_saved_dataset
from hf_packing.hub.manifest import MANIFEST_NAME


@contextmanager
def new_folder(output: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Gives a folder beside ``output``, which takes its name if the block succeeds."""
    output = Path(output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        if not (is_saved_dataset(output) or (output / MANIFEST_NAME).is_file()):
            raise SetupError(
                f"{output} exists and is not a saved dataset, so it is never replaced: choose another name"
            )
        if not overwrite:
            raise SetupError(f"{output} exists: choose another name, or ask to overwrite it")
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix=f".{output.name}.incomplete-", dir=output.parent, ignore_cleanup_errors=True
    ) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        if output.exists():
            output.rename(old)
        try:
            new.rename(output)
        finally:
            if old.exists() and not output.exists():
                shutil.move(old, output)
