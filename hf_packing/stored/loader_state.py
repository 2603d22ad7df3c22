"""The state of a ``StepLoader``. Any number of ranks can load it."""

from typing import NamedTuple

from hf_packing.core.errors import DataError, SetupError
from hf_packing.stored.checkpoint import ALL_ROWS, FIRST_ROWS
from hf_packing.stored.migrations import FORMAT_VERSION, Stored, changed_options, known_and_unknown, upgraded

_FIELDS = ("format_version", "settings", "epoch", "step", "positions")


class Place(NamedTuple):
    epoch: int = 0
    #: The steps of the epoch that are done.
    step: int = 0
    #: In a stream, those of the ranks that were reading it. None is the epoch's start.
    positions: list[Stored] | None = None


def loader_state(settings: Stored, place: Place, unknown: Stored) -> Stored:
    return dict(zip(_FIELDS, (FORMAT_VERSION, settings, *place), strict=True)) | unknown


def read_loader_state(state: Stored, settings: Stored) -> tuple[Place, Stored]:
    """The place, and the fields that a later release has added. Raises unless the same steps would follow."""
    if not isinstance(state, dict) or "format_version" not in state:
        raise DataError("this is not the state of a StepLoader: pass what its state_dict() returned")
    known, unknown = known_and_unknown(upgraded(state, "data state"), _FIELDS)
    is_whole = len(known) == len(_FIELDS) and isinstance(known["settings"], dict)
    if not is_whole or not all(type(known[name]) is int and known[name] >= 0 for name in ("epoch", "step")):
        raise DataError("this is not the state of a StepLoader, or it is damaged")
    for name, value in changed_options(known["settings"], settings, {}).items():
        if name in (FIRST_ROWS, ALL_ROWS):
            raise SetupError("this state was saved with other rows, or with the same in another order")
        raise SetupError(f"this state was saved with {name}={value!r}, and the loader has {settings[name]!r}")
    return Place(known["epoch"], known["step"], known["positions"]), unknown
