import itertools
import random
import warnings

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, IterableDatasetDict, LargeList, List, Value
from helpers import examples_of, loses_data, numbered, random_lengths, run_python

import hf_packing as hp


def consumed(packed):
    return list(packed), hp.report(packed)


def test_the_packed_row(kind):
    ids = [[41, 42], [51, 52, 53]]
    rows = Dataset.from_dict({"input_ids": ids, "labels": ids, "attention_mask": [[1, 1], [1, 1, 1]]})
    assert list(kind(rows).pack(64)) == [
        {
            "input_ids": [41, 42, 51, 52, 53],
            "labels": [-100, 42, -100, 52, 53],
            "position_ids": [0, 1, 0, 1, 2],
            "seq_lengths": [2, 3],
        }
    ]


@pytest.mark.parametrize("strategy", ["tight", "bfd", "sequential", "optimal", "wrap"])
def test_every_token_once(kind, strategy):
    for seed in range(12):
        rng = random.Random(seed)
        rows = numbered(random_lengths(rng.randint(1, 90), 20, seed, shortest=2), labels=True)
        rows = datasets.concatenate_datasets(
            [rows.shard(3, i) for i in range(min(3, len(rows)))] if len(rows) > 3 else [rows]
        )
        rows = rows.shuffle(seed) if seed % 2 else rows
        limit = rng.choice([None, 2, 4])
        packs = list(kind(rows).pack(24, strategy=strategy, max_examples=limit, buffer_size=rng.choice([1, 7, 50])))
        examples, expected = examples_of(packs), list(rows["input_ids"])
        if strategy == "wrap":
            assert list(itertools.chain(*examples)) == list(itertools.chain(*expected))
        else:
            assert examples == expected if strategy == "sequential" else sorted(examples) == sorted(expected)
        assert examples_of(packs, "labels") == [[-100, *example[1:]] for example in examples]
        assert examples_of(packs, "position_ids") == [list(range(len(example))) for example in examples]
        assert all(len(pack["input_ids"]) <= 24 and len(pack["seq_lengths"]) <= (limit or 24) for pack in packs)


@loses_data
def test_overflow_policies(kind):
    rows = kind(numbered([13, 2]))
    packs, report = consumed(rows.pack(5, overflow="split"))
    assert sorted(map(len, examples_of(packs))) == [2, 3, 5, 5]
    assert (report.packs, report.tokens, report.dropped, report.truncated_tokens) == (3, 15, {}, 0)
    packs, report = consumed(rows.pack(5, overflow="truncate"))
    assert (sorted(examples_of(packs)), report.truncated_tokens) == ([[1, 2, 3, 4, 5], [14, 15]], 8)
    packs, report = consumed(rows.pack(5))
    assert (examples_of(packs), report.dropped, report.dropped_rows) == ([[14, 15]], {"too_long": 1}, {"too_long": [0]})
    with pytest.raises(hp.DataError, match="row 0: it has 13 tokens, more than max_length=5"):
        list(rows.pack(5, overflow="error"))


@loses_data
def test_truncation_that_removes_the_answer_drops_the_row(kind):
    ids = list(range(1, 13))
    rows = Dataset.from_dict({"input_ids": [ids, [1, 2]], "labels": [[-100] * 9 + ids[9:], [1, 2]]})
    _, report = consumed(kind(rows).pack(8, overflow="truncate"))
    assert (report.dropped, report.examples, report.truncated_tokens) == ({"no supervised tokens": 1}, 1, 0)


@loses_data
def test_a_row_whose_only_label_is_its_first_is_dropped(kind):
    rows = Dataset.from_dict({"input_ids": [[5, 6], [7, 8]], "labels": [[5, -100], [7, 8]]})
    assert consumed(kind(rows).pack(8))[1].dropped == {"no supervised tokens": 1}


def test_one_warning_says_how_to_keep_rows(kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(kind(numbered([9, 2] * 20)).pack(8, buffer_size=4))
        list(kind(numbered([2] * 20)).pack(8))
    (message,) = [str(w.message) for w in caught if w.category is hp.DataLossWarning]
    assert "too_long" in message and 'overflow="truncate"' in message


@loses_data
def test_null_and_empty_rows_are_counted(kind):
    rows = Dataset.from_dict({"input_ids": [None, [], [1, 2], None], "labels": [None, [], [1, 2], [3]]})
    packs, report = consumed(kind(rows).pack(8))
    assert (examples_of(packs), report.dropped_rows) == ([[1, 2]], {"empty input_ids": [0, 1, 3]})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("container", [List, LargeList, lambda value: List(value, length=2)])
def test_any_integer_list(kind, dtype, container):
    features = Features(input_ids=container(Value(dtype)), labels=container(Value(dtype)))
    rows = Dataset.from_dict({"input_ids": [[9, 9], [1, 2], [3, 4]], "labels": [[9, 9], [1, 2], [3, 4]]}, features)
    (pack,) = kind(rows.select(range(1, 3))).pack(8)
    assert (pack["input_ids"], pack["labels"]) == ([1, 2, 3, 4], [-100, 2, -100, 4])


@loses_data
def test_padding_on_either_side_is_stripped(kind):
    columns = {
        "input_ids": [[0, 0, 1, 2], [3, 4, 5, 0], [0, 0, 0, 0], [0, 6, 7, 0]],
        "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]],
        "weights": [[0, 0, 0.5, 1.5], [2.5, 3.5, 4.5, 0], [0] * 4, [0, 5.5, 6.5, 0]],
    }
    (pack,), report = consumed(kind(Dataset.from_dict(columns)).pack(7))
    assert pack["input_ids"] == [1, 2, 3, 4, 5, 6, 7]
    assert pack["weights"] == [token - 0.5 for token in pack["input_ids"]]
    assert "attention_mask" not in pack and report.dropped == {"empty input_ids": 1}


@loses_data
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("cast", [int, bool])
def test_loss_masks_become_labels(kind, name, cast):
    masks = [[cast(bit) for bit in mask] for mask in ([0, 0, 1], [1, 1], [0, 0])]
    rows = Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5], [6, 7]], name: masks})
    (pack,), report = consumed(kind(rows).pack(8))
    assert (pack["labels"], pack[name]) == ([-100, -100, 3, -100, 5], [0, 0, 1, 1, 1])
    assert report.dropped == {"no supervised tokens": 1}


def test_other_columns(kind):
    columns = {
        "input_ids": [[1, 2], [3, 4, 5]],
        "offsets": [[[0, 1], [1, 2]], [[0, 1], [1, 2], [2, 3]]],
        "words": [["a", "b"], ["c", "d", "e"]],
        "meta": [{"id": 7}, {"id": 8}],
        "topic": [1, 0],
        "raw": ["x", "y"],
    }
    rows = Dataset.from_dict(columns).cast_column("topic", ClassLabel(names=["no", "yes"]))
    packed = kind(rows).pack(8, keep_columns=["meta", "topic"], position_ids=False)
    assert packed.features["topic"].feature.names == ["no", "yes"]
    (pack,) = packed
    assert pack.keys() == {"input_ids", "offsets", "words", "seq_lengths", "meta", "topic"}
    assert (pack["words"], pack["meta"], len(pack["offsets"])) == (list("abcde"), [{"id": 7}, {"id": 8}], 5)
    assert list(hp.unpack(packed)) == list(rows.remove_columns("raw"))


def test_class_labels_keep_their_first(kind):
    rows = Dataset.from_dict({"input_ids": [[50, 60], [70, 80]], "labels": [[1, 0], [2, 1]]})
    assert next(iter(kind(rows).pack(8)))["labels"] == [1, 0, 2, 1]
    assert next(iter(kind(rows).pack(8, mask_first_label=True)))["labels"] == [-100, 0, -100, 1]


def test_packs_can_be_packed_again(kind):
    rows = numbered(random_lengths(60, 8, shortest=2), labels=True)
    assert sorted(examples_of(kind(rows).pack(8).pack(32))) == list(rows["input_ids"])


def test_multiple_of_spreads_examples(kind):
    rows = numbered([4] * 14)
    packs = list(kind(rows).pack(8, multiple_of=3, buffer_size=4))
    assert len(packs) == 9 and sorted(examples_of(packs)) == list(rows["input_ids"])
    with pytest.raises(hp.DataError, match="7 examples cannot fill 9 packs"):
        list(kind(numbered([8] * 7)).pack(8, multiple_of=3))


def test_the_length_is_exact():
    assert len(numbered([6] * 10).pack(10)) == 10


def test_empty_input_gives_an_empty_typed_dataset():
    rows = numbered([2], labels=True)
    for empty in (rows.select([]), rows.filter(lambda _: False), rows.to_iterable_dataset().filter(lambda _: False)):
        packed = empty.pack(8)
        assert list(packed) == [] and packed.features == rows.pack(8).features
        assert hp.report(packed).packs == 0 and list(hp.unpack(packed)) == []


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a"]}, {}, "no input_ids column"),
        ({"input_ids": ["a"]}, {}, "must hold a list of integers"),
        ({"input_ids": [[0.5]]}, {}, "must hold a list of integers"),
        ({"input_ids": [[1], [1, None]]}, {}, "row 1: column 'input_ids' holds a null"),
        ({"input_ids": [[1, 2]], "labels": [[1, 2**31]]}, {}, "does not fit in 32 bits"),
        ({"input_ids": [[1, 2]], "labels": [1]}, {}, "name it in keep_columns"),
        ({"input_ids": [[1, 2], [3]], "labels": [[1, 2], [3, 4]]}, {}, "row 1: column 'labels' has length 2"),
        ({"input_ids": [[1, 2], [3]], "w": [[1, 2], [3, 4]]}, {}, "row 1: column 'w' has length 2"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, {}, "one run of ones"),
        ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1, 2]]}, {}, "one run of ones"),
        ({"input_ids": [[1, 2, 3]], "seq_lengths": [[1, 1]]}, {}, "does not add up"),
        ({"input_ids": [[1] * 9, []]}, {}, "all 2 rows were dropped.*too_long: 1"),
        ({"input_ids": [[1]]}, {"keep_columns": ["id"]}, "keep_columns names 'id'"),
        ({"input_ids": [[1]]}, {"overflow": "cut"}, "overflow must be one of"),
        ({"input_ids": [[1]]}, {"buffer_size": 0}, "buffer_size"),
    ],
)
def test_bad_input(kind, columns, options, message):
    with pytest.raises(hp.PackingError, match=message):
        list(kind(Dataset.from_dict(columns)).pack(8, **options))


@loses_data
def test_rows_outside_the_selection_are_not_judged():
    rows = Dataset.from_dict({"input_ids": [[1, 2], [3, None], [4] * 9], "labels": [[1, 2], [], [4] * 9]})
    packs, report = consumed(rows.select([2, 0, 0]).pack(8))
    assert (examples_of(packs), report.dropped_rows) == ([[1, 2], [1, 2]], {"too_long": [0]})


def test_dicts_of_splits():
    splits = DatasetDict(train=numbered([3, 4]), test=numbered([5, 5]))
    streams = IterableDatasetDict({name: rows.to_iterable_dataset() for name, rows in splits.items()})
    for source in (splits, streams):
        packed = source.pack(8)
        assert type(packed) is type(source) is type(hp.unpack(packed))
        assert {name: len(list(packs)) for name, packs in packed.items()} == {"train": 1, "test": 2}
        assert hp.report(packed)["test"].examples == 2
    with pytest.raises(hp.DataError, match="in split 'test'"):
        splits.pack(4)


def test_formats_carry_over(kind):
    (pack,) = kind(numbered([3, 4])).with_format("torch").pack(8)
    assert type(pack["seq_lengths"]).__name__ == "Tensor" and pack["input_ids"].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_hidden_columns_and_transforms():
    rows = numbered([3, 4], labels=True)
    packed = rows.with_format("numpy", columns=["input_ids"]).pack(8)
    assert packed[0].keys() == {"input_ids", "position_ids", "seq_lengths"} and "labels" in packed.column_names
    shortened = rows.with_transform(lambda batch: {"input_ids": [ids[:2] for ids in batch["input_ids"]]})
    assert shortened.pack(8)[0]["input_ids"] == [1, 2, 4, 5]


def test_import_needs_no_torch_and_overwrites_nothing():
    code = """
        import sys, datasets
        datasets.Dataset.pack = "theirs"
        import hf_packing as hp
        print(datasets.Dataset.pack, datasets.Dataset.bucket is hp.bucket, "torch" in sys.modules)
    """
    assert run_python(code) == "theirs True False"


def test_packs_that_have_only_positions(kind):
    columns = {"input_ids": [[1, 2, 3, 4], [5], [0, 6, 7]], "position_ids": [[0, 1, 0, 0], [0], [1, 0, 1]]}
    rows = Dataset.from_dict(columns | {"attention_mask": [[1] * 4, [1], [0, 1, 1]]})
    assert examples_of(kind(rows).pack(8)) == [[1, 2], [3], [4], [5], [6, 7]]


@loses_data
def test_a_piece_without_labels_counts_as_cut(kind):
    rows = Dataset.from_dict({"input_ids": [list(range(1, 10))], "labels": [[-100] * 5 + [6, 7, 8, 9]]})
    _, report = consumed(kind(rows).pack(4, overflow="split"))
    assert (report.dropped, report.tokens, report.truncated_tokens) == ({}, 5, 4)


def test_the_warning_counts_examples_where_rows_hold_several():
    rows = Dataset.from_dict({"input_ids": [[1] * 30, [1, 2]], "seq_lengths": [[10, 10, 10], [2]]})
    with pytest.warns(hp.DataLossWarning, match="dropped 3 examples from 2 rows"):
        rows.pack(4)
