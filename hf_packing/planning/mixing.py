"""New pack-mates where swapping examples of equal length would change little."""

import numpy as np

from hf_packing.planning.arrays import Ints, Shuffler, offsets_of
from hf_packing.planning.subset_sum import fullest_subset, step_cost

_MAX_STEPS = 200_000


def remix(rows: Ints, counts: Ints, lengths: Ints, max_examples: int | None, shuffler: Shuffler) -> tuple[Ints, Ints]:
    """Pool the packs two by two, and divide each pool anew at the same sums. Changes its arguments."""
    offsets, steps = offsets_of(counts).tolist(), 0
    for pack in range(0, len(counts) - 1, 2):
        start, middle, stop = offsets[pack : pack + 3]
        load = int(lengths[rows[start:middle]].sum())
        steps += (stop - start) * step_cost(load)
        if steps > _MAX_STEPS:
            break
        pool = rows[start:stop][shuffler.permutation(stop - start)]
        first, _ = fullest_subset(lengths[pool].tolist(), load)
        if not max_examples or max(len(first), len(pool) - len(first)) <= max_examples:
            rows[start:stop] = np.append(pool[first], np.delete(pool, first))
            counts[pack : pack + 2] = len(first), len(pool) - len(first)
    return rows, counts
