"""Follows the messages' texts through a chat template, to see whether it does more than write and search them."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from jinja2 import nodes


class _Kind(IntEnum):
    """How much a value may depend on the texts. Each kind allows less than the one before."""

    FIXED = 0
    #: A message, or a list of them.
    HOLDER = 1
    TEXT = 2
    #: An item of a content, which is a part or a single character.
    ITEM = 3


_TYPE_TESTS = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "number", "boolean"}
_TYPE_TESTS |= {"true", "false", "integer", "float"}
#: They give one answer for all texts that hold none of the template's constants.
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index"}
_SPLITS = {"split", "rsplit", "partition", "rpartition"}
_TO_TEXT = {"strip", "lstrip", "rstrip", "trim", "string", "safe", "tojson", "lower", "upper", "join", "indent"}
_TO_TEXT |= {"replace", "removeprefix", "removesuffix", "format", "map", "items", "values", *_SPLITS}
_SELECTIONS = {"selectattr", "rejectattr"}
_KEEPING = {"default", "d", "list", "namespace", "dict", "append", "update", *_SELECTIONS}


class _Reacts(Exception):
    """The template may treat two texts differently, though neither holds one of its constants."""


def only_searches_texts(tree: nodes.Template) -> bool:
    """False wherever it is in doubt, as for a template that measures a text, or compares two of them."""
    flow = _Flow(tree)
    try:
        known = None
        while known != flow.kinds:
            known = dict(flow.kinds)
            flow.kind_of(tree)
    except _Reacts:
        return False
    return True


class _Flow:
    def __init__(self, tree: nodes.Template) -> None:
        self.macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
        #: By name, wherever it is used. An attribute or a key has a dot before it.
        self.kinds: dict[str, _Kind] = defaultdict(lambda: _Kind.FIXED)
        self.kinds.update(dict.fromkeys(["messages", ".previtem", ".nextitem"], _Kind.HOLDER))
        self.kinds.update(dict.fromkeys([".content", ".text"], _Kind.TEXT))

    def kind_of(self, node: nodes.Node) -> _Kind:
        """That of an expression's value, or of what a statement writes."""
        match node:
            case nodes.Name():
                return self.kinds[node.name]
            case nodes.Getattr(attr=str(key)) | nodes.Getitem(arg=nodes.Const(value=str(key))):
                self.kind_of(node.node)
                return self.kinds[f".{key}"]
            case nodes.Getitem():
                is_cut = isinstance(node.arg, nodes.Slice) and self.kind_of(node.node) >= _Kind.TEXT
                _refuse_if(is_cut or self.kind_of(node.arg) != _Kind.FIXED)
                return self._item_of(node.node)
            case nodes.Keyword(key=str(key)) | nodes.Pair(key=nodes.Const(value=str(key))):
                self._note(f".{key}", self.kind_of(node.value))
                return min(self.kind_of(node.value), _Kind.HOLDER)
            case nodes.Assign():
                self._assign(node.target, self.kind_of(node.node))
                return _Kind.FIXED
            case nodes.AssignBlock():
                self._assign(node.target, _as_text(self._most(node.iter_child_nodes(exclude=["target"]))))
                return _Kind.FIXED
            case nodes.Macro():
                for parameter, default in zip(reversed(node.args), reversed(node.defaults), strict=False):
                    self._assign(parameter, self.kind_of(default))
                self._note(node.name, _as_text(self._most(node.body)))
                return _Kind.FIXED
            case nodes.For():
                self._assign(node.target, self._item_of(node.iter))
                return self._most(node.iter_child_nodes(exclude=["target", "iter"]))
            case nodes.If() | nodes.CondExpr():
                self.kind_of(node.test)
                return self._most(node.iter_child_nodes(exclude=["test"]))
            case nodes.Not():
                self.kind_of(node.node)
                return _Kind.FIXED
            case nodes.Test():
                _refuse_if(self._most(node.iter_child_nodes()) != _Kind.FIXED and node.name not in _TYPE_TESTS)
                return _Kind.FIXED
            case nodes.Compare():
                self._compare(node)
                return _Kind.FIXED
            case nodes.Call() | nodes.Filter():
                return self._call(node)
            case nodes.Concat():
                return _as_text(self._most(node.nodes))
        _refuse_if(isinstance(node, nodes.With))
        return self._most(node.iter_child_nodes())

    def _most(self, children: Iterable[nodes.Node]) -> _Kind:
        return max(map(self.kind_of, children), default=_Kind.FIXED)

    def _note(self, name: str, kind: _Kind) -> None:
        self.kinds[name] = max(self.kinds[name], kind)

    def _assign(self, target: nodes.Node, kind: _Kind) -> None:
        if isinstance(target, nodes.Name):
            self._note(target.name, kind)
        elif isinstance(target, nodes.NSRef | nodes.Getattr):
            self._note(f".{target.attr}", kind)
        else:
            for part in target.iter_child_nodes():
                self._assign(part, kind)

    def _item_of(self, node: nodes.Node) -> _Kind:
        kind = self.kind_of(node)
        return _Kind.ITEM if kind == _Kind.TEXT and name_of(node) not in _SPLITS else kind

    def _compare(self, node: nodes.Compare) -> None:
        left, operator, right = node.expr, node.ops[0].op, node.ops[0].expr
        if len(node.ops) > 1:
            _refuse_if(self._most(node.iter_child_nodes()) != _Kind.FIXED)
        elif isinstance(left, nodes.Filter) and left.name == "length" and getattr(right, "value", None) in (0, 1):
            self._most(left.iter_child_nodes())  # no text is empty, and a probe has one character
        elif operator in ("in", "notin") and not isinstance(right, nodes.List | nodes.Tuple):
            self.kind_of(right)
            _refuse_if(self.kind_of(left) != _Kind.FIXED)
        else:
            least, most = sorted([self.kind_of(left), self.kind_of(right)])
            is_order = operator not in ("eq", "ne", "in", "notin")
            is_inside = most == _Kind.ITEM and getattr(right, "value", None) != ""
            _refuse_if(least != _Kind.FIXED or is_inside or (is_order and most != _Kind.FIXED))

    def _call(self, call: nodes.Call | nodes.Filter) -> _Kind:
        name, owner = name_of(call), call.node
        if isinstance(call, nodes.Call):
            owner = call.node.node if isinstance(call.node, nodes.Getattr) else None
        given = self._most(call.iter_child_nodes(exclude=["node"]))
        if owner is None and name in self.macros:
            for parameter, argument in zip(self.macros[name].args, call.args, strict=False):
                self._assign(parameter, self.kind_of(argument))
            for keyword in call.kwargs:
                self._note(str(keyword.key), self.kind_of(keyword.value))
            return self.kinds[name]
        if owner is None:  # a function, or a filter of a whole block
            return self._applied(name, call, _Kind.TEXT if isinstance(call, nodes.Filter) else _Kind.FIXED, given)
        if name == "append":
            self._assign(owner, given)
        if name in ("first", "last"):
            return self._item_of(owner)
        return self._applied(name, call, self.kind_of(owner), given)

    def _applied(self, name: str, call: nodes.Call | nodes.Filter, own: _Kind, given: _Kind) -> _Kind:
        """The result of a filter or a method of ``own``, whose arguments are ``given``."""
        first = getattr(call.args[0], "value", None) if call.args else None
        if max(own, given) == _Kind.FIXED or name == "raise_exception":
            return _Kind.FIXED
        if name == "get" and isinstance(first, str):
            return max(self.kinds[f".{first}"], given)
        if name in _KEEPING:
            _refuse_if(name in _SELECTIONS and self.kinds[f".{first}"] != _Kind.FIXED)
            return max(own, given)
        _refuse_if(given != _Kind.FIXED and name != "format")
        if name in _SEARCHES:
            _refuse_if(own == _Kind.ITEM)
            return _Kind.FIXED
        if name in _TO_TEXT:
            _refuse_if(name in _SPLITS and not call.args)
            return max(own, given, _Kind.TEXT)
        _refuse_if(own != _Kind.HOLDER or name not in ("length", "count", "reverse", "keys"))
        return own if name == "reverse" else _Kind.FIXED


def name_of(call: nodes.Node) -> str:
    """That of the filter, method or function. It is empty for any other node."""
    if isinstance(call, nodes.Filter):
        return call.name
    return getattr(call.node, "attr", getattr(call.node, "name", "")) if isinstance(call, nodes.Call) else ""


def _as_text(kind: _Kind) -> _Kind:
    return _Kind.FIXED if kind == _Kind.FIXED else _Kind.TEXT


def _refuse_if(condition: bool) -> None:
    if condition:
        raise _Reacts
