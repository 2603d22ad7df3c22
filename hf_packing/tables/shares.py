"""How many tokens each source of a mixture has among some rows."""

from collections import Counter

import numpy as np
import pyarrow as pa

from hf_packing.core.ragged import Ints
from hf_packing.tables.lists import to_numpy


def sums_by_source(sources: pa.Array, counts: Ints) -> dict[str, int]:
    """``sources`` names the source of each count. Rows from no mixture are passed over."""
    coded = sources.dictionary_encode(null_encoding="encode")
    sums = np.bincount(to_numpy(coded.indices), counts, len(coded.dictionary))
    return {name: int(total) for name, total in zip(coded.dictionary.to_pylist(), sums, strict=True) if name}


def source_totals(sources: pa.Array, tokens: Ints, trained: Ints) -> Counter[str]:
    """As entries for a ledger's ``totals``."""
    counts = {"tokens": tokens, "trained_tokens": trained}
    return Counter(
        {f"{unit} of {name}": n for unit, each in counts.items() for name, n in sums_by_source(sources, each).items()}
    )


def totals_by_source(totals: Counter[str], unit: str) -> dict[str, int]:
    start = f"{unit} of "
    return {key.removeprefix(start): count for key, count in totals.items() if key.startswith(start)}
