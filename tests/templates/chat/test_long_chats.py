import random
import re

import pytest
from datasets import Dataset

import hf_packing as hp

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def agent_run(seed):
    """Each message has a mark: S, Q, C (call), R (result) or A, and a number."""
    rng, messages, calls = random.Random(seed), [{"role": "system", "content": "S0 Be kind."}], 0
    for number in range(6):
        messages.append({"role": "user", "content": f"Q{number}" + " why" * rng.randint(0, 9)})
        for _ in range(rng.choice([0, 1, 5])):
            calls += 1
            call = {"type": "function", "function": {"name": f"C{calls}", "arguments": {}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": f"R{calls}" + " so" * rng.randint(0, 20)})
        messages.append({"role": "assistant", "content": f"A{number}" + " yes" * rng.randint(0, 9)})
    return {"messages": messages}


def marks(tokenizer, ids):
    return re.findall(r"[SQCRA]\d+", tokenizer.decode([token for token in ids if token >= 0]))


def encoded(tokenizer, row, **options):
    rows = Dataset.from_list([row]).encode(hp.ChatTemplate(tokenizer, chat_template=TEMPLATE, strict=True, **options))
    first, examples = 0, []
    for length in rows[0].get("seq_lengths") or [len(rows[0]["input_ids"])]:
        examples.append({name: rows[0][name][first : first + length] for name in ("input_ids", "labels")})
        first += length
    return examples, rows[0].get("truncated_tokens")


def assert_whole(tokenizer, example, limit):
    found = marks(tokenizer, example["input_ids"])
    assert len(example["input_ids"]) <= limit and found[0] == "S0" and found[1][0] == "Q"
    assert [mark[1:] for mark in found if mark[0] == "C"] == [mark[1:] for mark in found if mark[0] == "R"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [90, 150, 300])
def test_split_turns_trains_every_answer_once(smol, seed, limit):
    (whole,), _ = encoded(smol, agent_run(seed))
    pieces, lost = encoded(smol, agent_run(seed), max_length=limit, overflow="split_turns")
    for piece in pieces:
        assert_whole(smol, piece, limit)
    trained = [label for piece in pieces for label in piece["labels"] if label >= 0]
    assert trained == [label for label in whole["labels"] if label >= 0] and lost == 0


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [90, 150, 300, 5000])
def test_keep_last_turns_keeps_the_end(smol, seed, limit):
    (whole,), _ = encoded(smol, agent_run(seed))
    (kept,), lost = encoded(smol, agent_run(seed), max_length=limit, overflow="keep_last_turns")
    assert_whole(smol, kept, limit)
    ending = marks(smol, kept["input_ids"])[2:]
    assert ending == marks(smol, whole["input_ids"])[-len(ending) :]
    assert lost == len(whole["input_ids"]) - len(kept["input_ids"]) and (limit < 5000 or kept == whole)


def test_each_turn_keeps_its_own_last_turns(smol):
    whole, _ = encoded(smol, agent_run(1), per_turn=True)
    kept, _ = encoded(smol, agent_run(1), per_turn=True, max_length=120, overflow="keep_last_turns")
    assert [marks(smol, e["labels"]) for e in kept] == [marks(smol, e["labels"]) for e in whole]
    assert max(len(example["input_ids"]) for example in kept) <= 120


def test_a_step_that_is_too_long_by_itself(smol):
    row = agent_run(0)
    row["messages"][-1]["content"] += " long" * 200
    pieces, lost = encoded(smol, row, max_length=150, overflow="split_turns")
    trained = [mark for piece in pieces for mark in marks(smol, piece["labels"])]
    assert "A4" in trained and "A5" not in trained and 200 < lost < 250
    template = hp.ChatTemplate(smol, chat_template=TEMPLATE, max_length=150, overflow="keep_last_turns")
    assert template(row)["drop_reason"] == "too_long"


@pytest.mark.parametrize("overflow", ["keep_last_turns", "split_turns"])
def test_a_last_question_does_not_cost_the_answer_before_it(smol, overflow):
    row = agent_run(0)
    row["messages"].append({"role": "user", "content": "more " * 200})
    pieces, lost = encoded(smol, row, max_length=150, overflow=overflow)
    assert marks(smol, pieces[-1]["labels"])[-1] == "A5" and lost > 200


def test_where_everything_is_trained_so_is_the_opening(smol):
    (kept,), _ = encoded(smol, agent_run(0), max_length=150, overflow="keep_last_turns", train_on="all")
    assert kept["labels"] == kept["input_ids"]
