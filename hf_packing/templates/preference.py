"""``PreferenceTemplate``."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from hf_packing.core import columns as c
from hf_packing.core.errors import RowError, SetupError
from hf_packing.core.types import Json, JsonObject, TokenizerLike
from hf_packing.templates.chat.messages import Conversation
from hf_packing.templates.chat.shapes.columns import ANY_SHAPE, VARIABLE
from hf_packing.templates.chat.shapes.conversation import is_messages_as_text
from hf_packing.templates.chat.shapes.reading import as_list, from_json
from hf_packing.templates.chat.template import ChatTemplate
from hf_packing.templates.columns import present_columns
from hf_packing.templates.documents import CompletionTemplate
from hf_packing.templates.encoding import Encoding, Example, Outcome, attempt
from hf_packing.templates.guards import ANSWER_GUARDS, Guard, guard_for, leave_out
from hf_packing.templates.limits import fit
from hf_packing.templates.rendered import RenderedTemplate, Rendering
from hf_packing.templates.rows import InputRow, filled_text, is_filled, text_of
from hf_packing.templates.tokenizing.engine import Tokens

#: The names of the two answers. Those of TRL's tokenized pairs come last.
_SIDES = [("chosen", "rejected"), ("chosen_response", "rejected_response"), ("response", "rejected_response")]
_SIDES += [
    ("messages", "rejected_messages"),
    ("chosen_ids", "rejected_ids"),
    ("chosen_input_ids", "rejected_input_ids"),
]
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = (*_CHATS, "prompt", "instruction", "question", "query", "prompt_ids", "prompt_input_ids")
_BESIDE_A_PROMPT = ("input", "context", "history")


class PreferenceTemplate(RenderedTemplate):
    """Two examples from each row, the chosen and then the rejected, which stay in one pack or are dropped together.

    Only the answers are trained. Messages go through the chat template. A ``prompt`` and answers that are all plain
    texts are joined as they are, with an EOS, as TRL joins them. Without a prompt, it is what both sides begin with.

    Args:
        as_chat: Read those plain texts as a user's message and the assistant's answers.
        overflow: ``"drop"``, ``"error"``, or ``"truncate"``, which cuts both sides at ``max_length``.
        chat_template, chat_template_kwargs, markers, date: As for ``ChatTemplate``.
    """

    mask_first_label = True
    _overflow_policies = ("drop", "truncate", "error")

    def __init__(
        self,
        tokenizer: TokenizerLike,
        *,
        as_chat: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: JsonObject | None = None,
        markers: str | None = None,
        max_length: int | None = None,
        overflow: str = "drop",
        strict: bool = False,
        engine: str = "auto",
        ignore_columns: str | Iterable[str] = (),
        date: str | None = None,
    ) -> None:
        super().__init__(
            tokenizer, engine, max_length=max_length, overflow=overflow, strict=strict, ignore_columns=ignore_columns
        )
        self.as_chat = as_chat
        self._plain = CompletionTemplate(self.tokenizer, engine=engine)
        self._chat = None
        if as_chat or chat_template or getattr(self.tokenizer, "chat_template", None):
            options: JsonObject = {"chat_template_kwargs": chat_template_kwargs, "markers": markers, "date": date}
            self._chat = _Sides(
                self.tokenizer,
                chat_template=chat_template,
                engine=engine,
                ignore_columns=self.ignore_columns,
                **options,
            )

    def _find_columns(self, names: Sequence[str]) -> dict[str, str]:
        pairs = [*_SIDES, ("messages", "rejected_response")]
        sides = next((found for pair in pairs if len(found := present_columns(names, pair)) == 2), None)
        if sides is None:
            shapes = ", ".join(" + ".join(pair) for pair in pairs)
            raise SetupError(f"PreferenceTemplate found no pair in the columns {list(names)}. It knows {shapes}")
        others = [name for name in names if name not in sides.values()]
        found = present_columns(others, [*_PROMPTS, *_BESIDE_A_PROMPT, *ANY_SHAPE])
        variables = present_columns(others, sorted(self._chat._variables) if self._chat else ())
        found |= {VARIABLE + name: column for name, column in variables.items() if column not in found.values()}
        is_tokenized = next(iter(sides)).endswith("_ids")
        return found | dict(zip(_SIDES[-2] if is_tokenized else _SIDES[0], sides.values(), strict=True))

    def _guards(self) -> Mapping[str, Guard]:
        return ANSWER_GUARDS

    def _recipe(self) -> object:
        return "preference", self.as_chat, self._chat and self._chat._recipe()

    def _list_columns(self) -> dict[str, str]:
        return super()._list_columns() | dict.fromkeys((c.POSITION_IDS, c.SEQ_LENGTHS, c.BUNDLE_SIZES), "int32")

    def _note_columns(self) -> list[str]:
        return [*super()._note_columns(), c.HAS_MARKERS]

    def _encode_batch(self, rows: Sequence[InputRow]) -> list[Outcome]:
        if rows and "chosen_ids" in rows[0]:
            return [attempt(_from_ids, row) for row in rows]
        return super()._encode_batch(rows)

    def _render(self, row: InputRow) -> list[Rendering]:
        answers = [_parsed(row[name], name) for name in _SIDES[0]]
        if not all(map(is_filled, answers)):
            raise RowError("missing chosen or rejected answer")
        if _is_whole_chat(answers[0]) and isinstance(answers[1], str):  # ms-swift gives only the other last answer
            answers[1] = [*answers[0][:-1], {"role": "assistant", "content": answers[1]}]
        prompt = next((name for name in _PROMPTS if is_filled(row.get(name))), None)
        has_messages = any(
            isinstance(value, list | dict) for value in (*answers, _parsed(row.get(prompt or ""), "prompt"))
        )
        if has_messages or prompt not in ("prompt", None) or (self.as_chat and prompt):
            if self._chat is None:
                raise SetupError("these pairs are chats, but the tokenizer has no chat template: pass chat_template=")
            return self._chat.render_pair(row, prompt, answers)
        return self._render_texts(row, prompt)

    def _render_texts(self, row: InputRow, prompt: str | None) -> list[Rendering]:
        texts = [filled_text(row, name) for name in _SIDES[0]]
        opening = text_of(row, prompt) if prompt else _common_words(*texts)
        if not opening:
            raise RowError("no prompt: the two texts do not begin alike")
        for name in row.keys() - {*_SIDES[0], prompt}:
            if is_filled(row[name]):
                leave_out(row, name, row[name], ANSWER_GUARDS["context"], [opening])
        answers = texts if prompt else [text[len(opening) :] for text in texts]
        sides = [InputRow({"prompt": opening, "completion": text}, row.reader, row.storage) for text in answers]
        return [_Plain(*self._plain._render(side)[0]) for side in sides]

    def _example(self, rendering: Rendering, tokens: Tokens) -> Example:
        return (
            self._plain._example(rendering, tokens)
            if isinstance(rendering, _Plain)
            else super()._example(rendering, tokens)
        )

    def _fit(self, row: InputRow, encoding: Encoding) -> Encoding:
        fitted = fit(encoding, self.max_length, self.overflow)
        if len(fitted.examples) < 2:
            raise RowError(c.TOO_LONG if fitted.truncated_tokens and self.max_length else c.NO_SUPERVISED_TOKENS)
        return fitted


class _Plain(Rendering):
    """A side that no chat template has rendered, and that therefore needs its BOS and EOS."""


class _Sides(ChatTemplate):
    """Renders the two conversations of a pair."""

    def render_pair(self, row: InputRow, prompt: str | None, answers: list[Json]) -> list[Rendering]:
        sides = [self._side(row, prompt, answer, answers) for answer in answers]
        try:
            read = [self._read(side) for side in sides]
        except RowError as error:
            if error.reason == c.NEEDS_WEIGHTS:
                raise RowError("a message of a preference pair has a weight other than 0 or 1") from None
            raise
        first = _first_difference(read[0][1], read[1][1])
        renderings = []
        for side, (labeller, chat, trained) in zip(sides, read, strict=True):
            # An answer that the row gives apart from its prompt is trained whole, even where both begin alike.
            own = {index for index in trained if index >= first or chat.first_answer}
            if not own:
                raise RowError("one conversation is only the beginning of the other, so it has no answer of its own")
            renderings.append(self._render_until(side, labeller, chat, len(chat.messages), own))
            row.ignored |= side.ignored
            for name, number in side.counts.items():
                row.count(name, number)
        return renderings

    def _side(self, row: InputRow, prompt: str | None, answer: Json, both: list[Json]) -> InputRow:
        """The row in a shape that ``ChatTemplate`` reads."""
        values = {name: value for name, value in row.items() if name not in (*_SIDES[0], *_PROMPTS)}
        unused = [name for name in _PROMPTS if name != prompt and is_filled(row.get(name))]
        if _is_whole_chat(answer):
            values["messages"] = answer
            unused += [prompt] if prompt else []
        elif prompt is None:
            raise RowError("missing prompt")
        elif prompt == "instruction" and isinstance(answer, str):
            values |= {"instruction": row[prompt], "output": answer}
        else:
            asked = from_json(row[prompt], prompt) if prompt in _CHATS else _parsed(row[prompt], prompt)
            values |= {"prompt": asked, "completion": answer}
        for name in unused:  # often the prompt again, which is harmless
            texts = [
                item.get("content", item.get("value")) if isinstance(item, dict) else item
                for item in as_list(row[name])
            ]
            leave_out(row, name, texts, guard_for("context", ANSWER_GUARDS), [*values.values(), *both])
        return InputRow(values, row.reader, row.storage)


def _parsed(value: Json, name: str) -> Json:
    return from_json(value, name) if is_messages_as_text(value) else value


def _is_whole_chat(answer: Json) -> bool:
    """Whether a side brings its own prompt."""
    if not isinstance(answer, list) or not isinstance(answer[0], dict):
        return False
    return str(answer[0].get("role") or answer[0].get("from")).lower() in ("system", "developer", "user", "human")


def _first_difference(one: Conversation, other: Conversation) -> int:
    """Of equal conversations, the last message is the answer."""
    pairs = enumerate(zip(one.messages, other.messages, strict=False))
    shorter = min(len(one.messages), len(other.messages))
    is_same_length = len(one.messages) == len(other.messages)
    return next((index for index, (a, b) in pairs if a != b), shorter - 1 if is_same_length else shorter)


def _common_words(one: str, other: str) -> str:
    """What both begin with, up to the space before the first word that differs."""
    common = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
    return common[: max(common.rfind(" "), common.rfind("\n"), 0)] or common


def _from_ids(row: InputRow) -> Encoding:
    prompt = row.get("prompt_ids", row.get("prompt_input_ids"))
    if not prompt or not row["chosen_ids"] or not row["rejected_ids"]:
        raise RowError("missing prompt_ids, chosen_ids or rejected_ids")
    examples = []
    for answer in (row["chosen_ids"], row["rejected_ids"]):
        ids, labels = np.array([*prompt, *answer], np.int32), np.array([c.IGNORE] * len(prompt) + answer, np.int32)
        examples.append(Example({c.INPUT_IDS: ids, c.LABELS: labels}))
    return Encoding(examples)
