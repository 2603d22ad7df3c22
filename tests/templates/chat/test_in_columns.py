"""Chats that are encoded together, straight from their column, against the same chats read one by one."""

import json
import random

import pyarrow as pa
import pytest
from datasets import Dataset
from helpers import CHATML, chat
from templates.chat.test_fast_path import both_ways, random_chats
from tokenizers import normalizers
from transformers import AutoTokenizer

import hf_packing as hp
from hf_packing.templates.chat import in_columns

ANSWER = {"role": "assistant", "content": "Tell"}
ASK = {"role": "user", "content": "Ask"}
#: Rows that look much like plain chats, and are not.
ODD_ROWS = [
    {"messages": None},
    {"messages": []},
    {"messages": [ASK]},
    {"messages": [ASK, None]},
    {"messages": [ASK, {"role": "assistant", "content": None}]},
    {"messages": [ASK, {"role": None, "content": "Tell"}]},
    {"messages": [ASK, {"role": "gpt", "content": "Tell"}]},
    {"messages": [ASK, {"role": "narrator", "content": "Tell"}]},
    {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]},
    {"messages": [ASK | {"name": "A"}, ANSWER]},
    {"messages": [ASK, ANSWER], "system": "Be brief."},
    {"messages": [ASK, ANSWER], "label": False},
    {"messages": [ASK, ANSWER, ASK, ANSWER], "only_last": True},
    {"messages": [ASK], "completion": "Tell"},
    {"question": "Ask", "answer": "Tell"},
]
ODD_LINES = [
    "not JSON",
    r'{"messages": [{"role": "user", "content": "\ud800"}, {"role": "assistant", "content": "Tell"}]}',
    r'{"messages": [{"role": "user", "content": "\udc00"}, {"role": "assistant", "content": "Tell"}]}',
    '{"messages": [{"role": "user", "content": "a", "content": "b"}, {"role": "assistant", "content": "Tell"}]}',
    '{"messages": [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": 1.10}]}',
    json.dumps({"messages": json.dumps([ASK, ANSWER])}),
]


@pytest.fixture
def together(monkeypatch):
    """For each row that was offered, whether it was encoded in columns."""
    taken, offer = [], hp.ChatTemplate._encoded_in_columns

    def counted(self, *arguments):
        rows = offer(self, *arguments)
        taken.extend(row is not None for row in rows)
        return rows

    monkeypatch.setattr(hp.ChatTemplate, "_encoded_in_columns", counted)
    return taken


def mixed_rows():
    rows = [row | {"id": number} for number, row in enumerate(random_chats(400, 1) + ODD_ROWS * 6)]
    random.Random(0).shuffle(rows)
    return rows


def as_dataset(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset(pa.table({name: [row.get(name) for row in rows] for name in names}))


def as_file(rows, folder):
    lines = [*map(json.dumps, rows), *ODD_LINES * 6]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return hp.load_rows(folder / "chats.jsonl")


@pytest.mark.parametrize("source", ["structs", "file"])
@pytest.mark.parametrize(
    "run",
    [
        lambda rows, template: rows.encode(template),
        lambda rows, template: rows.shuffle(seed=0).encode(template, keep_columns=["id"]),
        lambda rows, template: rows.map(template, batched=True, batch_size=300, remove_columns=rows.column_names),
    ],
    ids=["encode", "shuffled", "map"],
)
def test_odd_rows_among_plain_ones(smol, tmp_path, together, source, run):
    rows = as_dataset(mixed_rows()) if source == "structs" else as_file(mixed_rows(), tmp_path)
    fast, plain = (run(rows, hp.ChatTemplate(smol, engine=engine)).to_list() for engine in ("auto", "reference"))
    assert fast == plain and 200 < sum(together) < 400


@pytest.mark.parametrize(
    "options",
    [
        {"train_on": "all"},
        {"train_on": "last"},
        {"max_length": 90},
        {"max_length": 90, "overflow": "truncate"},
        {"max_length": 90, "overflow": "split"},
        {"max_length": 90, "overflow": "keep_last_turns"},
        {"chat_template": "{% for m in messages %}\u25b6{{ m.role }}\uff1a{{ m.content }}\u25c0\n{% endfor %}"},
    ],
    ids=str,
)
def test_each_option(smol, together, options):
    fast, plain = both_ways(smol, random_chats(400, 2), **options)
    assert fast == plain and sum(together) > 100


def test_a_tokenizer_that_normalises(smol, together):
    tokenizer = AutoTokenizer.from_pretrained(smol.name_or_path, chat_template=CHATML)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    fast, plain = both_ways(tokenizer, [chat("Ask", "cafe\u0301"), *random_chats(4, 3)] * 80)
    assert fast == plain and sum(together) > 100


def test_a_large_batch_is_taken_in_parts_and_a_huge_row_is_left(smol, together, monkeypatch):
    monkeypatch.setattr(in_columns, "_BYTES_AT_A_TIME", 2**15)
    fast, plain = both_ways(smol, [*random_chats(1000, 4), chat("Ask", "long " * 2**13)])
    assert fast == plain and sum(together) > 500 and not together[1000]


def test_strict_names_the_row_that_fails(smol, together):
    rows = Dataset.from_list([chat("Ask " * 20, "Tell")] * 200 + [{"messages": [ASK]}])
    with pytest.raises(hp.DataError, match=r"row 200 .*Ask"):
        rows.encode(hp.ChatTemplate(smol, strict=True))
    assert sum(together) > 150


def test_a_limit_that_is_changed_after_use_holds(smol):
    rows, template = Dataset.from_list([chat("Ask " * 30, "Tell")] * 100), hp.ChatTemplate(smol)
    assert set(rows.encode(template)["drop_reason"]) == {""}
    template.max_length = 20
    assert set(rows.encode(template)["drop_reason"]) == {"too_long"}


def test_chunks_that_arrow_cannot_combine(smol):
    def chunk(first):
        names = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), [str(first + n) for n in range(100)])
        fields = {"role": ["user", "assistant"] * 50, "content": ["Say " * 30] * 100, "name": names}
        return pa.ListArray.from_arrays(range(0, 101, 2), pa.table(fields).to_batches()[0].to_struct_array())

    table = pa.table({"messages": pa.chunked_array([chunk(0), chunk(100)])})
    assert hp.ChatTemplate(smol)(table)["drop_reason"].to_pylist() == [""] * 100


def test_invalid_unicode_in_the_templates_own_text_fails_the_rows(smol):
    options = {"chat_template": "{{ note }}" + CHATML, "chat_template_kwargs": {"note": "a\udc80"}}
    fast, plain = both_ways(smol, [chat("Ask " * 30, "Tell")] * 100, **options)
    assert fast == plain and fast[-1]["drop_reason"] == "invalid Unicode"
