"""The two conversations of a preference pair."""

import json
import re

from hf_packing.core import columns as c
from hf_packing.core.errors import RowError
from hf_packing.core.types import Json
from hf_packing.templates.chat.messages import REASONING, Conversation
from hf_packing.templates.chat.shapes.reading import as_list, from_json
from hf_packing.templates.chat.template import ChatTemplate
from hf_packing.templates.guards import ANSWER_GUARDS, leave_out
from hf_packing.templates.rendered import Rendering
from hf_packing.templates.rows import InputRow, is_filled

ANSWERS = ("chosen", "rejected")
CHATS = ("messages", "conversations", "conversation")
PROMPTS = (*CHATS, "prompt", "instruction", "question", "query", "prompt_ids", "prompt_input_ids")
_SPEAKERS = {"role", "from"}
_PYTHON_MESSAGES = re.compile(r"\s*\[?\s*\{'(role|from|content|value)':")


class PairRenderer(ChatTemplate):
    """Renders each side as ``ChatTemplate`` does, and trains only its answer."""

    def render_pair(self, row: InputRow, prompt: str | None, answers: list[Json]) -> list[Rendering]:
        """``prompt`` names the row's column for it, if it has one."""
        if is_whole_chat(answers[0]) and not is_whole_chat(answers[1]):  # ms-swift gives only the other last answer
            other = {"role": "assistant", "content": answers[1]} if isinstance(answers[1], str) else answers[1]
            answers = [answers[0], [*answers[0][:-1], *as_list(other)]]
        sides = [_side(row, prompt, answer, answers) for answer in answers]
        try:
            read = [self._read(side) for side in sides]
        except RowError as error:
            if error.reason == c.NEEDS_WEIGHTS:
                raise RowError("a message of a preference pair has a weight other than 0 or 1") from None
            raise
        renderings = []
        for answer, side, (drawer, chat, trained) in zip(answers, sides, read, strict=True):
            if is_whole_chat(answer):
                first = _first_difference(read[0][1], read[1][1])
            else:
                first = chat.first_answer if isinstance(answer, list) and "prompt" in side else len(chat.messages) - 1
            own = {index for index in trained if index >= first}
            if not own:
                raise RowError("one conversation is only the beginning of the other, so it has no answer of its own")
            renderings.append(self._render_until(side, drawer, chat, len(chat.messages), own))
            row.ignored |= side.ignored
            for name, number in side.counts.items():
                row.count(name, number)
        return renderings


def _side(row: InputRow, prompt: str | None, answer: Json, both: list[Json]) -> InputRow:
    """The row in a shape that ``ChatTemplate`` reads."""
    values = {name: value for name, value in row.items() if name not in (*ANSWERS, *PROMPTS)}
    unused = [name for name in PROMPTS if name != prompt and is_filled(row.get(name))]
    if is_whole_chat(answer):
        values["messages"] = answer
        unused += [prompt] if prompt else []
    elif prompt is None:
        raise RowError("missing prompt")
    elif prompt == "instruction" and _is_one_text(answer):
        values |= {"instruction": row[prompt], "output": _texts(answer)[0]}
    else:
        asked = from_json(row[prompt], prompt) if prompt in CHATS else parsed(row[prompt], prompt)
        if isinstance(asked, list) and not is_whole_chat(asked[-1:]) and _texts(asked[-1]) == _texts(both[0]):
            asked = asked[:-1]  # the chat holds the chosen answer already
        values |= {"prompt": asked, "completion": answer}
    for name in unused:  # often the prompt again, which is harmless
        leave_out(row, name, _texts(parsed(row[name], name)), ANSWER_GUARDS["context"], [*values.values(), *both])
    return InputRow(values, row.reader, row.storage)


def parsed(value: Json, name: str) -> Json:
    """Messages that a cell holds as JSON text. Any other value, such as an answer that is JSON, stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        items = as_list(json.loads(value))
    except ValueError:
        if _PYTHON_MESSAGES.match(value):
            raise RowError(f"{name} holds messages as Python prints them, not as JSON: save the rows as JSON") from None
        return value
    are_messages = all(isinstance(item, dict) and item.keys() & _SPEAKERS for item in items)
    has_content = are_messages and any(item.keys() & {"content", "value", "tool_calls"} for item in items)
    return from_json(value, name) if has_content else value


def is_whole_chat(answer: Json) -> bool:
    """Whether a side brings its own prompt."""
    if not isinstance(answer, list) or not answer or not isinstance(answer[0], dict):
        return False
    return str(answer[0].get("role") or answer[0].get("from")).lower() in ("system", "developer", "user", "human")


def _texts(value: Json) -> list[Json]:
    return [item.get("content", item.get("value")) if isinstance(item, dict) else item for item in as_list(value)]


def _is_one_text(answer: Json) -> bool:
    """A text, or one message that has nothing but a speaker and a text."""
    first, *others = as_list(answer)
    return not others and isinstance(_texts(first)[0], str) and (isinstance(first, str) or len(first) == 2)


def _first_difference(one: Conversation, other: Conversation) -> int:
    """Keys such as an id do not count. Of equal conversations, the last message is the answer."""
    for index, (a, b) in enumerate(zip(one.messages, other.messages, strict=False)):
        if any(a.get(key) != b.get(key) for key in ("role", "content", "tool_calls", REASONING)):
            return index
    shorter = min(len(one.messages), len(other.messages))
    return shorter - 1 if len(one.messages) == len(other.messages) else shorter
