"""What a template makes of one row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError, RowError, SetupError
from hf_packing.core.image_files import ImageFile
from hf_packing.core.ragged import Numbers

Columns = dict[str, Numbers]
_T = TypeVar("_T")
# No row can cause these, so they must not pass as a million dropped rows.
_BUGS = (SetupError, NotImplementedError, NameError, ImportError, MemoryError)


@dataclass
class Example:
    """One training sequence: an array for each per-token column."""

    columns: Columns
    #: The token counts after which a whole assistant turn has ended.
    turn_ends: Sequence[int] = ()
    images: Sequence[ImageFile] = ()

    def __len__(self) -> int:
        return len(self.columns[c.INPUT_IDS])

    def cut(self, start: int, stop: int) -> "Example":
        """With the images that lie wholly inside. It ends early, before an image that ``stop`` would cut."""
        if not self.images:
            return Example({name: values[start:stop] for name, values in self.columns.items()})
        marks = self.columns[c.IMAGE_TOKENS]
        starts = np.flatnonzero(marks == c.IMAGE_START)
        if stop < len(marks) and marks[stop] == c.IN_IMAGE:
            stop = int(starts[starts < stop][-1])
        images = [image for image, at in zip(self.images, starts, strict=True) if start <= at < stop]
        return Example({name: values[start:stop] for name, values in self.columns.items()}, images=images)

    def is_trained(self) -> bool:
        return c.LABELS not in self.columns or bool((self.columns[c.LABELS] != c.IGNORE).any())


@dataclass
class Encoding:
    """The examples that one row makes."""

    examples: list[Example] = field(default_factory=list)
    truncated_tokens: int = 0
    has_markers: bool = False

    @property
    def images(self) -> list[list[ImageFile]]:
        return [list(example.images) for example in self.examples]

    def column(self, name: str) -> Numbers:
        if name == c.SEQ_LENGTHS:
            return np.array([len(example) for example in self.examples], np.int32)
        if name == c.BUNDLE_SIZES and name not in self.examples[0].columns:  # the row's examples stay together
            return np.array([len(self.examples)], np.int32)
        if name == c.POSITION_IDS and name not in self.examples[0].columns:
            return np.concatenate([np.arange(len(example), dtype=np.int32) for example in self.examples])
        if len(self.examples) == 1:
            return self.examples[0].columns[name]
        return np.concatenate([example.columns[name] for example in self.examples])


Outcome = Encoding | DataError


def from_mapping(output: Mapping[str, Any] | None, types: Mapping[str, str]) -> Encoding:
    """Check what a user's own template returned."""
    if output is not None and not isinstance(output, Mapping):
        raise SetupError(f"a template must return a dict with input_ids, got {type(output).__name__}")
    if not output:
        raise RowError(c.EMPTY)
    images = [image for own in output.get(c.IMAGES) or () for image in own] if c.IMAGE_TOKENS in types else []
    unknown = output.keys() - {*types, c.ATTENTION_MASK, *([c.IMAGES] if c.IMAGE_TOKENS in types else [])}
    if unknown:
        raise SetupError(f"the template returned {sorted(unknown)}; declare each in its `token_columns`, with a dtype")
    types = {
        name: dtype for name, dtype in types.items() if name not in (c.POSITION_IDS, c.SEQ_LENGTHS, c.BUNDLE_SIZES)
    }
    output = {c.LABELS: output.get(c.INPUT_IDS), **output}
    missing = types.keys() - output.keys()
    if missing:
        raise SetupError(f"the template returned no {sorted(missing)}")
    if output[c.INPUT_IDS] is None or not len(output[c.INPUT_IDS]):
        raise RowError(c.EMPTY)
    real = np.asarray(output.get(c.ATTENTION_MASK, np.ones(len(output[c.INPUT_IDS]))), bool)
    columns = {}
    for name, dtype in types.items():
        given = np.asarray(output[name])
        if given.shape != real.shape or given.ndim != 1:
            raise RowError(f"{name} of the wrong length", f"shape {given.shape}, expected {real.shape}")
        columns[name] = given.astype(dtype)[real]
        if np.dtype(dtype).kind != "f" and (columns[name] != given[real]).any():
            raise RowError(f"{name} does not fit {dtype}")
    whole = Example(columns, images=images)
    if c.IMAGE_TOKENS in columns and np.count_nonzero(columns[c.IMAGE_TOKENS] == c.IMAGE_START) != len(images):
        raise RowError(f"{c.IMAGES} does not have the images that {c.IMAGE_TOKENS} marks")
    edges = np.cumsum([0, *output.get(c.SEQ_LENGTHS, [len(whole)])]).tolist()
    if edges[-1] != len(whole):
        raise RowError("seq_lengths does not add up to the row's tokens")
    return Encoding([whole.cut(start, stop) for start, stop in pairwise(edges)])


def attempt(action: Callable[..., _T], *arguments: Any) -> _T | DataError:
    """The result for one row, or the error that stopped it."""
    try:
        return action(*arguments)
    except _BUGS:
        raise
    except DataError as error:
        return error
    except Exception as error:
        failure = RowError(f"{type(error).__name__}: {error}"[:120])
        failure.__cause__ = error
        return failure
