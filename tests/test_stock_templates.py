"""Every chat template that the installed TRL ships, read from its package."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import SMOL, trained_runs
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import hf_packing as hp

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
STOCK = [name for name in SOURCES if "_training" not in name]
TAG = re.compile(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]+\]")

#: The pairs that render the same text but train different parts of it, and why.
DISAGREEMENTS = dict.fromkeys(
    ["deepseekv4_1_flash", "deepseekv4_1_flash_1017"],
    "Earlier turns start with `</think>`, which the generation prompt does not supply, so we train it. "
    "TRL does the same for GLM, but not here.",
)


def message(role, content, **extra):
    return {"role": role, "content": content, **extra}


def call(number):
    function = {"name": f"lookup{number}", "arguments": {"place": f"Argument{number}"}}
    return {"id": f"callid00{number}", "type": "function", "function": function}


def result(number):
    return message("tool", f"Result{number}", name=f"lookup{number}", tool_call_id=f"callid00{number}")


PLAIN = [
    message("user", "Query1"),
    message("assistant", "Reply1"),
    message("user", "Query2"),
    message("assistant", "Reply2"),
]
SCHEMA = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Schema1"}},
    "required": ["place"],
}
TOOLS = [{"type": "function", "function": {"name": "lookup1", "description": "Schema2", "parameters": SCHEMA}}]
CHATS = {
    "plain": PLAIN,
    "system": [message("system", "System1"), *PLAIN],
    "spaces": [m | {"content": f" {m['content']} \n"} for m in PLAIN],
    "ends with the user": PLAIN[:3],
    "inline reasoning": [
        m | {"content": "<think>\nThought1\n</think>\n\n" * (m["role"] != "user") + m["content"]} for m in PLAIN
    ],
    "reasoning": [m | ({"reasoning_content": "Thought1"} if m["role"] != "user" else {}) for m in PLAIN],
    "tools": [PLAIN[0], message("assistant", "", tool_calls=[call(1)]), result(1), *PLAIN[1:]],
    "ends with a call": [PLAIN[0], message("assistant", "Reply1", tool_calls=[call(1)])],
    "two calls": [PLAIN[0], message("assistant", "", tool_calls=[call(1), call(2)]), result(1), result(2), PLAIN[1]],
}


@pytest.fixture(scope="module")
def tokenizer():
    """A real tokenizer to which every template's tags are single tokens, as they are to the models' own."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, bos_token="<bos>", eos_token="<eos>")
    tokenizer.add_tokens(sorted({tag for source in SOURCES.values() for tag in TAG.findall(source)}))
    return tokenizer


def reference(tokenizer, source, messages, **options):
    """The messages as the template takes them, and their text. Vision templates take only lists of parts."""
    for given in (messages, [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]):
        try:
            text = tokenizer.apply_chat_template(given, chat_template=source, tokenize=False, **options)
        except Exception:
            continue
        if "Query1" in text and "'text':" not in text:
            return given, text
    return None, None


@pytest.mark.parametrize("name", STOCK)
def test_labels_on_a_stock_template(tokenizer, name):
    source = SOURCES[name]
    template = hp.ChatTemplate(tokenizer, chat_template=source, engine="reference")
    checked, end_token = 0, ""
    for kind, messages in CHATS.items():
        calls = sum(len(m.get("tool_calls", ())) for m in messages)
        tools = TOOLS if calls else None
        given, text = reference(tokenizer, source, messages, tools=tools)
        if text is None:
            continue
        output = template({"messages": messages, "tools": tools})
        if len(set(re.findall(r"Argument\d", text))) < calls:
            assert output["drop_reason"] == "template drops tool calls", kind
            continue
        assert output["drop_reason"] == "", kind
        encoding = {key: output[key].tolist() for key in ("input_ids", "labels")}
        assert (
            encoding["input_ids"]
            == tokenizer.apply_chat_template(given, chat_template=source, tools=tools)["input_ids"]
        )
        runs = trained_runs(tokenizer, encoding)
        assert re.findall(r"(?:Reply|Thought|Argument)\d", "".join(runs)) == re.findall(
            r"(?:Reply|Thought|Argument)\d", text
        ), kind
        assert not re.search(r"(Query|System|Result|Schema)\d", "".join(runs)), kind
        assert not any(re.match(r"\s*(<[^>]*>)?(<\W*)?(assistant|model|user|CHATBOT)", run, re.I) for run in runs), kind
        assert all(re.search(r"[>\]]\s*$", run) or text.endswith(run) for run in runs), kind
        end_token = end_token or TAG.findall(runs[0])[-1]
        assert not any(re.search(re.escape(run) + r"\s*" + re.escape(end_token), text) for run in runs), kind
        checked += 1
    assert checked >= 4


def test_the_same_trained_text_as_the_patched_copies(tokenizer):
    compared, different = 0, set()
    for name in STOCK:
        patched = SOURCES.get(f"{name}_training")
        given, text = reference(tokenizer, SOURCES[name], PLAIN)
        if patched is None or text != reference(tokenizer, patched, PLAIN)[1]:
            continue
        options = {"chat_template": patched, "return_assistant_tokens_mask": True, **tokenizer.special_tokens_map}
        _, (spans,) = render_jinja_template([given], **options)
        marked = {index for start, stop in spans for index in range(start, stop)}
        theirs = "".join(char if index in marked else "\0" for index, char in enumerate(text))
        encoding = hp.ChatTemplate(tokenizer, chat_template=SOURCES[name], engine="reference").encode(
            {"messages": PLAIN}
        )
        compared += 1
        if [run.strip() for run in trained_runs(tokenizer, encoding)] != [
            run.strip() for run in theirs.split("\0") if run
        ]:
            different.add(name)
    assert different == DISAGREEMENTS.keys()
    assert compared >= 70 and compared - len(different) >= 63
