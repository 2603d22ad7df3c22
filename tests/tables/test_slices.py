import numpy as np
import pytest

from hf_packing.tables.slices import join_slices


@pytest.mark.parametrize("kinds", [["i1"] * 3, ["i4"] * 3, ["i8"] * 3, ["f4"] * 3, ["?"] * 3, ["i2", "i4", "i8"]])
@pytest.mark.parametrize("count", [1, 200])
def test_slices_of_any_length_and_type_are_joined(kinds, count):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(100, size=80).astype(kind) for kind in kinds]
    owners, starts, lengths = (rng.integers(top, size=count) for top in (3, 60, 20))
    joined = join_slices(arrays, owners, starts, lengths, np.int32)
    expected = [value for o, s, n in zip(owners, starts, lengths, strict=True) for value in arrays[o][s : s + n]]
    assert joined.tolist() == expected and joined.dtype == np.int32 and joined.flags.writeable
