"""What in a message's text a chat template might react to, read off its syntax tree.

Where this is in doubt it says too much, which only sends a row the slow way.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jinja2 import nodes

from hf_packing.templates.chat.text_flow import name_of, only_searches_texts

_STRIPPING = {"strip", "lstrip", "rstrip", "trim"}
_AT_AN_EDGE = {"startswith", "endswith", "removeprefix", "removesuffix"}
_SEARCHING = {"split", "rsplit", "partition", "rpartition", "replace", "find", "rfind", "index", "count"}
#: Their arguments are never looked for in a text. What they do to every text shows in the probes.
_HARMLESS = {"raise_exception", "strftime_now", "get", "join", "items", "keys", "values", "dictsort"}
_HARMLESS |= {"length", "list", "string", "tojson", "safe", "lower", "upper", "capitalize", "title", "indent", "range"}


@dataclass(frozen=True)
class Triggers:
    """All texts are in lower case."""

    anywhere: tuple[str, ...]
    at_an_edge: tuple[str, ...]

    @classmethod
    def of(cls, tree: nodes.Template, variables: Iterable[str]) -> "Triggers | None":
        """``variables`` are the texts that the template is given. None if it might react to anything."""
        if not only_searches_texts(tree):
            return None
        found = [*_search(tree, "anywhere"), *(("anywhere", text) for text in variables)]
        anywhere, edges = (
            {text.lower() for use, text in found if use == kind and text} for kind in ("anywhere", "edge")
        )
        return cls(tuple(anywhere), tuple(edges))

    def are_in(self, contents: list[str], joined: str) -> bool:
        """``joined`` is the contents with a NUL between them."""
        lowered, edges = joined.lower(), self.at_an_edge
        if any(text in lowered for text in self.anywhere):
            return True
        if not any(text in lowered for text in edges):
            return False
        texts = [text for content in contents for text in (content.lower(), content.lower().strip())]
        return any(text.startswith(edges) or text.endswith(edges) for text in texts)


def _search(node: nodes.Node, use: str) -> Iterator[tuple[str, str]]:
    """Each constant text under the node, with its ``use``: looked for "anywhere", at an "edge", or only "written"."""
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        if use == "strip":  # each of its characters is taken off an edge
            yield from (("edge", char) for char in node.value)
        else:
            yield use, node.value
    for child, own_use in _children(node, use):
        yield from _search(child, own_use)


def _children(node: nodes.Node, use: str) -> list[tuple[nodes.Node, str]]:
    children = list(node.iter_child_nodes())
    if isinstance(node, nodes.Output):
        return [(child, "written") for child in children]
    if isinstance(node, nodes.Add | nodes.Concat | nodes.List | nodes.Tuple | nodes.Operand):
        return [(child, use) for child in children]
    if isinstance(node, nodes.CondExpr):
        return [(child, "anywhere" if child is node.test else use) for child in children]
    if isinstance(node, nodes.Getitem):
        return [(node.node, use), (node.arg, "written")]
    if isinstance(node, nodes.Compare):
        operator, right = node.ops[0].op, node.ops[0].expr
        is_search = operator in ("in", "notin") and not isinstance(right, nodes.List | nodes.Tuple)
        return [(child, "anywhere" if is_search else "edge") for child in children]
    if isinstance(node, nodes.Call | nodes.Filter):
        uses = _uses_of_arguments(node)
        arguments = [child for child in children if child is not node.node]
        own = [] if node.node is None else [(node.node, use)]
        return own + [(child, uses[min(number, len(uses) - 1)]) for number, child in enumerate(arguments)]
    return [(child, "anywhere") for child in children]


def _uses_of_arguments(call: nodes.Call | nodes.Filter) -> list[str]:
    """The last stands for all further arguments."""
    name = name_of(call)
    if name in _STRIPPING:
        return ["strip"]
    if name in _AT_AN_EDGE:
        return ["edge"]
    if name in _SEARCHING and call.args:
        return ["anywhere", "written"]
    return ["written"] if name in _HARMLESS else ["anywhere"]
