"""What in a message's text a chat template might react to, read off its syntax tree.

Where this is in doubt it says too much, which only sends a row the slow way.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jinja2 import nodes

from hf_packing.templates.chat.text_flow import Use, searches_of

_LONGEST = 256


class _Computed(Exception):
    """What the template looks for is known only when it runs."""


@dataclass(frozen=True)
class Triggers:
    """All texts are in folded case.

    A template may search a content that it has joined to other text. So it is enough that a content holds a part of
    what is sought: the last part at its start, the first part at its end, or any part as the whole of it.
    """

    anywhere: tuple[str, ...]
    at_the_start: tuple[str, ...]
    at_the_end: tuple[str, ...]
    #: Those of which a part is enough, with a NUL between them.
    wholes: str

    @classmethod
    def of(cls, tree: nodes.Template, variables: Mapping[str, object]) -> "Triggers | None":
        """``variables`` are those that the template is given. None if it might react to anything."""
        searches = searches_of(tree)
        if searches is None:
            return None
        sought: dict[Use, set[str]] = {use: set() for use in Use}
        try:
            for use, expression in searches:
                sought[use].update(text.casefold() for text in _texts_of(expression, tree, variables) if text)
        except _Computed:
            return None
        wholes = sought[Use.ANYWHERE] | sought[Use.AT_AN_EDGE] | set("".join(sought[Use.STRIPPED]))
        if any(len(text) > _LONGEST for text in wholes):
            return None
        return cls(
            anywhere=tuple(sought[Use.ANYWHERE] | sought[Use.AS_A_KEY]),
            at_the_start=tuple({text[place:] for text in wholes for place in range(len(text))}),
            at_the_end=tuple({text[: place + 1] for text in wholes for place in range(len(text))}),
            wholes="\0".join(wholes),
        )

    def are_in(self, contents: list[str]) -> bool:
        if not self.anywhere and not self.wholes:
            return False
        folded = [content.casefold() for content in contents]
        joined = "\0".join(folded)
        return any(text in joined for text in self.anywhere) or any(
            text.startswith(self.at_the_start) or text.endswith(self.at_the_end) or text in self.wholes
            for text in {*folded, *map(str.strip, folded)}
        )


def _texts_of(expression: nodes.Node, tree: nodes.Template, variables: Mapping[str, object]) -> list[str]:
    """Those that a literal, or a name that stands only for literals, may be."""
    if not isinstance(expression, nodes.Name):
        return _literal_texts(expression)
    places = [name for name in tree.find_all(nodes.Name) if name.name == expression.name and name.ctx != "load"]
    values = [step.node for step in tree.find_all(nodes.Assign) if getattr(step.target, "name", "") == expression.name]
    given = variables.get(expression.name)
    if len(values) < len(places) or not isinstance(given, str | None):
        raise _Computed
    return [given or "", *(text for value in values for text in _literal_texts(value))]


def _literal_texts(expression: nodes.Node) -> list[str]:
    if isinstance(expression, nodes.List | nodes.Tuple):
        return [text for item in expression.items for text in _literal_texts(item)]
    if not isinstance(expression, nodes.Const):
        raise _Computed
    return [expression.value] if isinstance(expression.value, str) else []
