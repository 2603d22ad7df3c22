"""The options by which ``pack`` mixes its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from datasets import Dataset, IterableDataset

from hf_packing.core.errors import SetupError, check_choice
from hf_packing.planning.recipe import UNITS, stages_of
from hf_packing.transforms.mix import mix


@dataclass(frozen=True)
class Mixing:
    """A name for each input, and the other arguments of ``mix``."""

    names: list[str]
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        places: Sequence[str],
        shares: str | None,
        total_tokens: int | None,
        seed: int,
        by: str,
        temperature: float,
        max_passes: int | None,
    ) -> "Mixing | None":
        """None without ``--shares``. Raises ``SetupError`` before any input is read."""
        if shares is None:
            if (total_tokens, by, temperature, max_passes) != (None, "tokens", 1, None):
                raise SetupError("--total-tokens, --share-by, --temperature and --max-passes need --shares")
            return None
        check_choice("--share-by", by, UNITS)
        names = _names_of(places)
        weights = shares if shares == "size" else _weights(shares, names)
        options = {"total_tokens": total_tokens, "seed": seed, "by": by, "max_passes": max_passes}
        return cls(names, {"shares": weights, "temperature": temperature, **options})

    def mix(self, parts: Sequence[Dataset | IterableDataset]) -> Dataset | IterableDataset:
        return mix(dict(zip(self.names, parts, strict=True)), **self.options)


def _names_of(places: Sequence[str]) -> list[str]:
    """As few last parts of each path as tell them apart, since the names are stored with the packs."""
    paths = [PurePath(place).parts or (place,) for place in places]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    raise SetupError("an input is named twice: name it once, with a larger share")


def _weights(text: str, names: list[str]) -> dict[str, float]:
    try:
        numbers = [float(word.strip().removesuffix("%")) for word in text.replace("/", ",").split(",")]
    except ValueError:
        raise SetupError(f"--shares takes numbers with commas between them, or size; got {text!r}") from None
    if len(numbers) != len(names):
        raise SetupError(f"--shares has {len(numbers)} numbers for the {len(names)} inputs {names}")
    weights = dict(zip(names, numbers, strict=True))
    stages_of(weights, names, 1)
    return weights
