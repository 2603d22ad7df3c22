"""A row's columns as one conversation."""

import json

from hf_packing.core.errors import RowError
from hf_packing.templates.chat.messages import Context, Conversation, Message, content_parts
from hf_packing.templates.chat.shapes.columns import (
    ANSWERS_BESIDE_MESSAGES,
    ANY_SHAPE,
    IMAGE_COLUMNS,
    SHAPES,
    SYSTEM_COLUMNS,
    VARIABLE,
    Shape,
)
from hf_packing.templates.chat.shapes.images import IMAGE_TYPES
from hf_packing.templates.chat.shapes.items import read_messages
from hf_packing.templates.chat.shapes.reading import Reading, from_json
from hf_packing.templates.guards import ANSWER_GUARDS, as_flag, guard_for, leave_out
from hf_packing.templates.rows import USE_LOAD_ROWS, InputRow, Storage, filled_text, is_filled, text_of


def read_conversation(reading: Reading, context: Context) -> Conversation:
    """Raises ``RowError`` if the row cannot be read. A column that is not used is listed, or fails the row."""
    row = reading.row
    shape = _shape_of(row)
    if len(shape.needed) == 2 and _is_messages_as_text(row[shape.needed[0]]):
        row.update({name: from_json(row[name], name) for name in shape.needed if _is_messages_as_text(row[name])})
    used = set(shape.needed)
    if len(shape.needed) == 1:
        messages, first_answer = _read_chat(reading, shape, used)
    elif _is_alpaca(row, shape):
        messages, first_answer = _read_alpaca(reading, shape, used), 0
    else:
        messages = _read_side(reading, shape.needed[0], "user")
        first_answer = len(messages)
        messages += _read_side(reading, shape.needed[1], "assistant")
    if row.keys() <= used:
        return Conversation(messages, context, first_answer)

    system = _read_system(reading, [*SYSTEM_COLUMNS, *(["context"] if _is_palm(row) else [])], messages, used)
    messages = system + messages
    for name in row.keys() - used - {*ANY_SHAPE, *IMAGE_COLUMNS}:
        if not name.startswith(VARIABLE) and is_filled(row[name]):
            # Beside an instruction, a question is a part of the prompt.
            is_input = name in ("question", "query") and shape.needed[0] == "instruction"
            leave_out(row, name, row[name], guard_for("input" if is_input else name, ANSWER_GUARDS), messages)
    return Conversation(messages, context, first_answer + len(system), bool(as_flag(row.get("only_last"))))


def _shape_of(row: InputRow) -> Shape:
    """Where datasets of several shapes were joined, each row fills the columns of one."""
    shapes = [shape for shape in SHAPES if shape.needed[0] in row and shape.needed[-1] in row]
    if len(shapes) == 1:
        return shapes[0]
    return max(shapes, key=lambda shape: sum(row[name] is not None for name in shape.needed) / len(shape.needed))


def _is_messages_as_text(value: object) -> bool:
    """As a CSV cell holds them."""
    if not isinstance(value, str) or not value.startswith("[{"):
        return False
    try:
        return all(isinstance(item, dict) and item.keys() >= {"role", "content"} for item in json.loads(value))
    except ValueError:
        return False


def _read_chat(reading: Reading, shape: Shape, used: set[str]) -> tuple[list[Message], int]:
    row, (name,) = reading.row, shape.needed
    if row[name] is None:
        raise RowError(f"missing {name}")
    messages = read_messages(from_json(row[name], name), reading)
    if messages[-1]["role"] == "assistant":
        return messages, 0
    answer = next((name for name in ANSWERS_BESIDE_MESSAGES if is_filled(row.get(name))), None)
    if answer is None and is_filled(row.get("answer")):  # as often the bare solution that a reward checks
        raise RowError("the messages end without an answer: rename column 'answer' to 'completion' to train it")
    if answer is None:
        return messages, 0
    used.add(answer)
    return messages + _read_side(reading, answer, "assistant"), len(messages)


def _read_side(reading: Reading, name: str, role: str) -> list[Message]:
    """A prompt or an answer: a text, messages, or the parts of one message."""
    value = reading.row[name]
    if not isinstance(value, list | dict):
        return [{"role": role, "content": filled_text(reading.row, name)}]
    items, reading = value if isinstance(value, list) else [value], reading.of(value)
    if items and all(isinstance(item, dict) and item.get("type") in ("text", *IMAGE_TYPES) for item in items):
        items = [{"role": role, "content": items}]
    elif reading.storage in (Storage.JSON, Storage.UNKNOWN) and not all(isinstance(item, dict) for item in items):
        raise RowError(f"{name} is not a text or a list of messages; if it was a text, {USE_LOAD_ROWS}")
    return read_messages(items, reading)


def _is_alpaca(row: InputRow, shape: Shape) -> bool:
    has_more = any(is_filled(row.get(name)) for name in shape.optional)
    return shape.needed[0] == "instruction" or (has_more and isinstance(row[shape.needed[0]], str))


def _read_alpaca(reading: Reading, shape: Shape, used: set[str]) -> list[Message]:
    """A prompt with an input or a context, after the exchanges of its history."""
    row, (prompt, answer) = reading.row, shape.needed
    used.update(name for name in shape.optional if name in row)
    history = from_json(row.get("history") or [], "history") if "history" in used else []
    if not all(isinstance(turn, dict) for turn in history):
        if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
            raise RowError("history is not a list of [prompt, answer] pairs")
        history = [{"user": asked, "assistant": answered} for asked, answered in history]
    earlier = read_messages(list(history), reading.of(row.get("history")).of(history)) if history else []
    names = [prompt, *(name for name in ("input", "context") if name in shape.optional)]
    parts = [text_of(row, name) for name in names if row.get(name) not in (None, "")]
    if not parts:
        raise RowError(f"missing {prompt}")
    asked = {"role": "user", "content": "\n\n".join(parts)}
    return [*earlier, asked, {"role": "assistant", "content": filled_text(row, answer)}]


def _is_palm(row: InputRow) -> bool:
    """PaLM's chats name an ``author``, and keep the system text in ``context``."""
    messages = row.get("messages")
    return isinstance(messages, list) and any(isinstance(item, dict) and item.get("author") for item in messages)


def _read_system(reading: Reading, names: list[str], messages: list[Message], used: set[str]) -> list[Message]:
    """A system message for each of these columns, unless the conversation opens with the same text."""
    row, system = reading.row, list[Message]()
    for name in names:
        if not is_filled(row.get(name)):
            continue
        used.add(name)
        content = row[name] if isinstance(row[name], list | dict) else text_of(row, name)
        (message,) = read_messages([{"role": "system", "content": content}], reading.of(row[name]))
        openings = [content_parts(m) for m in (*system, *messages[:1]) if m["role"] == "system"]
        if content_parts(message) not in openings:
            system.append(message)
    return system
