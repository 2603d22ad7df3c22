"""How a template opens and ends an assistant turn, learned by rendering a few probes."""

import re
from dataclasses import dataclass

from hf_packing.templates.chat.messages import Message
from hf_packing.templates.chat.renderer import Renderer, Tools, probe_call

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s\"']+\]")
# Texts are compared in whole units, so that `<think>` shares nothing with `<tool_call>`.
_UNIT = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)

_SYSTEM: Message = {"role": "system", "content": "QzSystem"}
_USER: Message = {"role": "user", "content": "QzUser"}
_ANSWER: Message = {"role": "assistant", "content": "QzAnswer"}
_NEXT: Message = {"role": "user", "content": "QzNext"}
_LAST: Message = {"role": "assistant", "content": "QzLast"}
_CALL = probe_call("QzName", "QzValue")
_RESULT: Message = {"role": "tool", "name": "QzName", "content": "QzResult"}


@dataclass(frozen=True)
class Opening:
    """The template's text between a message and the assistant's answer to it."""

    #: All that a generation prompt puts there. The model writes none of it.
    prompt: str
    #: The part of that which stands before every answer.
    required: str
    #: Its end, which names the assistant.
    header: str


@dataclass(frozen=True)
class Grammar:
    #: By the role of the message before.
    openings: dict[str, Opening]
    #: What follows the text of an answer, up to its end-of-turn token, when the chat goes on and when it does not.
    answer_ends: tuple[str, ...]
    #: The tokens that end a turn, with or without tool calls.
    stop_tags: tuple[str, ...]
    #: What lies between the end of a tool call and its result.
    result_opening: str
    #: What the template adds after the last turn, such as EOS.
    chat_end: str
    #: Every tag that gives the chat its structure.
    tags: frozenset[str]


def shared_prefix(first: str, second: str) -> str:
    length = 0
    for one, other in zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        length = one.end()
    return first[:length]


def learn_grammar(render: Renderer, tools: Tools) -> Grammar:
    probe = _Probe(render, tools)
    after_user, after_result = probe.opening([_USER]), probe.opening([_USER, _CALL, _RESULT])
    between, last = (
        probe.after([_USER, _ANSWER, _NEXT, _LAST], "QzAnswer", "QzNext"),
        probe.after([_USER, _ANSWER], "QzAnswer"),
    )
    # Some templates write the assistant's header at the end even when no generation prompt is asked for.
    header = after_user.header if probe.after([_USER], "QzUser") == after_user.prompt else ""
    last = _without_header(last, header)
    shared = shared_prefix(between, last).rstrip()
    answer_end = shared or _first_mark(between)
    answer_ends = (answer_end, shared or last.rstrip() or last)

    call_between = probe.after([_USER, _CALL, _RESULT, _LAST], "QzValue", "QzResult")
    call_last = _without_header(probe.after([_USER, _CALL], "QzValue"), header)
    call_end = shared_prefix(call_between, call_last)
    if not last.strip() or not _ends_in_tag(call_end):
        call_end += _first_mark(call_between[len(call_end) :]) if answer_end.strip() else ""
    stops = [_TAG.findall(end)[-1] for end in (*answer_ends, call_end, call_last) if _ends_in_tag(end)]
    if not last.strip():  # the next role's token ends a turn, so a closing tag of the call does not
        stops = [_TAG.findall(end)[-1] for end in (answer_end, call_end) if _ends_in_tag(end)]
    chat_end = last[len(answer_ends[1]) :].rstrip()

    next_prompt = _without_prefix(probe.after([_USER, _ANSWER], "QzAnswer", prompt=True), answer_ends[1]).lstrip()
    openings = {
        "user": after_user,
        "tool": after_result if after_result.required else after_user,
        "assistant": Opening(
            next_prompt, shared_prefix(next_prompt, after_user.header) or after_user.header, after_user.header
        ),
    }
    structure = (
        after_user.required,
        after_result.required,
        between,
        last,
        probe.after([_SYSTEM, _USER], "QzSystem", "QzUser"),
    )
    tags = frozenset(tag for text in structure for tag in _TAG.findall(text)) | frozenset(stops)
    return Grammar(openings, answer_ends, tuple(dict.fromkeys(stops)), call_between[len(call_end) :], chat_end, tags)


class _Probe:
    def __init__(self, render: Renderer, tools: Tools) -> None:
        self.render = render
        self.tools = tools

    def after(self, messages: list[Message], start: str, stop: str | None = None, prompt: bool = False) -> str:
        """The rendering between two probe words. Empty if the template refuses or drops them."""
        _, found, rest = self.render.try_render(messages, self.tools, prompt).rpartition(start)
        if not found or (stop is not None and stop not in rest):
            return ""
        return rest.partition(stop)[0] if stop else rest

    def opening(self, messages: list[Message]) -> Opening:
        word = messages[-1]["content"]
        closing, prompt = self.after(messages, word), self.after(messages, word, prompt=True)
        answers = [self.after([*messages, _ANSWER, *rest], word, "QzAnswer") for rest in ([], [_NEXT, _LAST])]
        common = shared_prefix(answers[0], answers[1] or answers[0])
        if prompt == closing and len(common) > len(prompt):
            prompt = common  # the template ignores add_generation_prompt
        required = shared_prefix(prompt, common)
        if call := self.after([*messages, _CALL], word, "QzName"):
            required = shared_prefix(required, call) or required
        required = required.strip()
        header = _without_prefix(required, closing.strip()).strip() if closing != prompt else ""
        if not header:
            tags = list(_TAG.finditer(required))
            header = required[tags[1 if len(tags) > 1 else 0].start() :] if tags else required
        return Opening(prompt.lstrip(), required, header)


def _without_prefix(text: str, prefix: str) -> str:
    return text[len(shared_prefix(text, prefix)) :]


def _without_header(text: str, header: str) -> str:
    return text.rstrip().removesuffix(header) if header and text.rstrip().endswith(header) else text


def _first_mark(text: str) -> str:
    """The tag that a text starts with, or else its leading whitespace."""
    indent = len(text) - len(text.lstrip())
    tag = _TAG.match(text, indent)
    return text[: tag.end() if tag else indent]


def _ends_in_tag(text: str) -> bool:
    tags = _TAG.findall(text)
    return bool(tags) and text.rstrip().endswith(tags[-1])
