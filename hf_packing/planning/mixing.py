"""New pack-mates where swapping examples of equal length would change little."""

import numpy as np

from hf_packing.planning.arrays import Ints, Shuffler, offsets_of
from hf_packing.planning.subset_sum import fullest_subset, step_cost

_MAX_STEPS = 200_000


def remix(rows: Ints, packs: Ints, lengths: Ints, max_examples: int | None, shuffler: Shuffler) -> Ints:
    """Pool the packs two by two and divide each pool anew at the same sums. Returns each row's new pack."""
    order = shuffler.argsort(packs // 2)
    offsets = offsets_of(np.bincount(packs // 2)).tolist()
    sizes = lengths[rows[order]]
    loads = np.bincount(packs, lengths[rows]).astype(np.int64).tolist()
    mixed, steps = packs.copy(), 0
    for pool in range(len(loads) // 2):
        start, stop = offsets[pool], offsets[pool + 1]
        steps += (stop - start) * step_cost(loads[2 * pool])
        if steps > _MAX_STEPS:
            break
        first, _ = fullest_subset(sizes[start:stop].tolist(), loads[2 * pool])
        if not max_examples or max(len(first), stop - start - len(first)) <= max_examples:
            members = order[start:stop]
            mixed[members] = 2 * pool + 1
            mixed[members[first]] = 2 * pool
    return mixed
