"""Running a chat template, in the dialect of messages that it expects."""

import re
import uuid
from datetime import datetime
from functools import lru_cache
from typing import Any

from hf_packing.compat.transformers import as_template_data, as_template_messages
from hf_packing.core.errors import RowError
from hf_packing.core.types import JsonObject, Tokenizer
from hf_packing.templates.chat.dialect import PROBE_USER, Dialect, learn_dialect
from hf_packing.templates.chat.messages import IS_JSON, Context, Message, is_plain
from hf_packing.templates.chat.sandbox import compile_chat_template
from hf_packing.templates.chat.source import Source
from hf_packing.templates.chat.triggers import Triggers

# Stands in for a JSON result. It never reaches a rendering, and no row can hold it.
_STAND_IN = f"Qz{uuid.uuid4().hex}"
_QUOTED_STAND_IN = re.compile(rf'"{_STAND_IN}(\d+)"')


class Renderer:
    """One template with one set of its options. ``date`` is the day that it prints, in ISO form."""

    def __init__(self, tokenizer: Tokenizer, source: Source, options: JsonObject, date: str | None) -> None:
        from transformers import PreTrainedTokenizerBase

        self.source = source
        self._tokenizer = tokenizer
        self._options = options
        self._is_standard = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
        given = as_template_data({**tokenizer.special_tokens_map, **options})
        self._variables = {"tools": None, "documents": None, **given}
        if date is not None:
            self._variables["strftime_now"] = lambda format: datetime.fromisoformat(date).strftime(format)
        self.dialect = learn_dialect(lambda dialect, messages: self.try_render(messages, dialect=dialect), source)
        self.is_assistants_role = lru_cache(maxsize=64)(self._is_assistants_role)

    def __call__(
        self,
        messages: list[Message],
        context: Context | None = None,
        prompt: bool = False,
        source: str = "",
        dialect: Dialect | None = None,
    ) -> str:
        """The text, with a generation prompt if ``prompt``. Raises ``RowError`` if the template refuses."""
        dialect = dialect or self.dialect
        if not (dialect.quotes_results and any(IS_JSON in message for message in messages)):
            return self._run(dialect.adapted(messages), context, prompt, source)
        # The template would encode JSON text a second time. It quotes a word instead, which then gives way.
        hidden = [m | {"content": f"{_STAND_IN}{i}"} if IS_JSON in m else m for i, m in enumerate(messages)]
        text = self._run(dialect.adapted(hidden), context, prompt, source)
        return _QUOTED_STAND_IN.sub(lambda word: messages[int(word[1])]["content"], text)

    def try_render(self, messages: list[Message], context: Context | None = None, **options: Any) -> str:
        """Gives "" if the template refuses."""
        try:
            return self(messages, context, **options)
        except RowError:
            return ""

    def triggers(self) -> Triggers | None:
        """None where the template might react to anything in a text."""
        if not self._is_standard:
            return None
        tree = self.source.compiled.environment.parse(self.source.text)
        return Triggers.of(tree, self._variables)

    def knows_role(self, role: str) -> bool:
        return role in self.source.constants or f"<|{role}|>" in self._tokenizer.get_added_vocab()

    def _is_assistants_role(self, role: str) -> bool:
        """Whether a message of this role opens and ends as an answer does, and unlike a message of the user."""

        def margins(role: str) -> tuple[str, str]:
            text = self.try_render([PROBE_USER, {"role": role, "content": "QzText"}, PROBE_USER])
            before, found, after = text.partition("QzUser")[2].partition("QzText")
            return (before.strip(), after.partition("QzUser")[0].strip()) if found else ("", "")

        (opening, ending), (answer_opening, answer_ending) = margins(role), margins("assistant")
        prompt = self.try_render([PROBE_USER], prompt=True).partition("QzUser")[2].strip()
        headers = tuple(header for header in (answer_opening, prompt) if not margins("user")[0].startswith(header))
        return opening.startswith(headers) and ending.endswith(answer_ending)

    def _run(self, messages: list[Message], context: Context | None, prompt: bool, source: str) -> str:
        try:
            if not self._is_standard:
                options = {"chat_template": source or self.source.text, **self._options, **(context or {})}
                return str(
                    self._tokenizer.apply_chat_template(
                        messages, tokenize=False, add_generation_prompt=prompt, **options
                    )
                )
            # apply_chat_template would collect the special tokens and copy the messages for every row.
            compiled = compile_chat_template(source) if source else self.source.compiled
            variables = self._variables | as_template_data(context) if context else self._variables
            messages = messages if all(map(is_plain, messages)) else as_template_messages(messages)
            return compiled.render(variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:
            raise RowError(f"template error: {error}"[:120]) from error
