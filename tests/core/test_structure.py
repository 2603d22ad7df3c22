"""One rule for boundaries, wherever rows are read."""

import pytest
from datasets import Dataset
from helpers import examples_of, loses_data
from models import tiny

import hf_packing as hp

IDS = [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("boundaries", "lengths"),
    [
        ({"position_ids": [0, 1, 0, 1, 2]}, [2, 3]),
        ({"position_ids": [2, 3, 2, 3, 4]}, [2, 3]),
        ({"position_ids": [0, 7, 1, 8, 9]}, [2, 3]),
        ({"position_ids": [0, 0, 0, 1, 2]}, [1, 1, 3]),
        ({"position_ids": [0, 1, 2, 3, 4], "seq_lengths": [4, 1]}, [4, 1]),
        ({"position_ids": [0, 1, 2, 0, 1], "seq_lengths": []}, [3, 2]),
    ],
)
def test_every_reader_finds_the_same_examples(boundaries, lengths, gpt2):
    row = {"input_ids": IDS, **boundaries}
    rows = Dataset.from_list([row])
    assert rows.pack(8)[0]["seq_lengths"] == lengths
    assert sorted(map(len, rows.bucket(batch_size=8)[0]["input_ids"])) == sorted(lengths)
    assert hp.report(rows).examples == len(lengths)
    positions = hp.PackedCollator(tiny("llama"))([row])["position_ids"].flatten().tolist()
    assert positions == [position for length in lengths for position in range(length)]
    with pytest.raises(hp.DataError, match="holds several examples"):
        hp.PaddingCollator(gpt2)([row])
    if "seq_lengths" in row:
        assert list(map(len, hp.unpack(rows)["input_ids"])) == lengths


def bundled(*rows):
    return Dataset.from_list(
        [{"input_ids": IDS, "labels": IDS, "seq_lengths": [2, 3], "bundle_sizes": [2]} | row for row in rows]
    )


@loses_data
def test_a_bundle_is_dropped_whole(kind):
    untrained = {"labels": [1, 2, -100, -100, -100]}
    packed = kind(bundled(untrained, untrained | {"bundle_sizes": [1, 1]}, {})).pack(8, strategy="sequential")
    (pack,) = packed
    assert (examples_of([pack]), pack["bundle_sizes"]) == ([[1, 2], [1, 2], [3, 4, 5]], [1, 2])
    assert hp.report(packed).dropped == {"no supervised tokens": 2}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: bundled({}).pack(8, strategy="wrap"), "cannot pack bundles"),
        (lambda: bundled({}).pack(8, overflow="split"), "would part the examples of a bundle"),
        (lambda: bundled({}).bucket(batch_size=2), "bucket would part the bundles"),
        (lambda: bundled({}).pack(4, overflow="error"), "it has 5 tokens, more than max_length=4"),
        (lambda: bundled({}).pack(8, multiple_of=2), "cannot fill 2 packs"),
        (lambda: bundled({}, {"bundle_sizes": [3]}).pack(8), "row 1: bundle_sizes does not add up"),
    ],
)
def test_nothing_parts_a_bundle(action, message):
    with pytest.raises(hp.PackingError, match=message):
        action()


def test_unpack_warns_that_it_parts_bundles():
    with pytest.warns(hp.DataLossWarning, match="bundles in 'bundle_sizes' are parted"):
        assert len(hp.unpack(bundled({}).pack(8))) == 2


def test_positions_that_skip_are_one_example():
    rows = Dataset.from_dict({"input_ids": [IDS], "position_ids": [[0, 1, 50, 51, 52]]})
    assert examples_of(rows.pack(8)) == rows.bucket(batch_size=2)[0]["input_ids"] == [IDS]
