"""Follows the messages' texts through a chat template, to see what it looks for in them and whether it does more."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, IntEnum, auto

from jinja2 import nodes


class _Kind(IntEnum):
    """How much a value may depend on the texts. Each kind allows less than the one before."""

    FIXED = 0
    #: A message, or a list of them.
    HOLDER = 1
    TEXT = 2
    #: An item of a content, which is a part or a single character.
    ITEM = 3


class Use(Enum):
    """How a text is looked for."""

    ANYWHERE = auto()
    #: At the start or the end, or as the whole.
    AT_AN_EDGE = auto()
    #: Each of its characters is taken off the edges.
    STRIPPED = auto()
    #: As a key of a content's part.
    AS_A_KEY = auto()


_TYPE_TESTS = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "number", "boolean"}
_TYPE_TESTS |= {"true", "false", "integer", "float"}
#: They give one answer for all texts that do not hold what is looked for.
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index"}
_SPLITS = {"split", "rsplit", "partition", "rpartition"}
#: What each method or filter does with its first argument.
_USES = dict.fromkeys(["find", "rfind", "index", "replace", *_SPLITS], Use.ANYWHERE)
_USES |= dict.fromkeys(["startswith", "endswith", "removeprefix", "removesuffix"], Use.AT_AN_EDGE)
_USES |= dict.fromkeys(["strip", "lstrip", "rstrip", "trim"], Use.STRIPPED)
_TO_TEXT = {"string", "safe", "tojson", "lower", "upper", "join", "format", "items", "values", *_USES}
_SELECTIONS = {"selectattr", "rejectattr"}
_KEEPING = {"default", "d", "list", "namespace", "dict", "append", "update", *_SELECTIONS}


class _Reacts(Exception):
    """The template may treat two texts differently, though neither holds what it looks for."""


def searches_of(tree: nodes.Template) -> list[tuple[Use, nodes.Node]] | None:
    """The expressions that are looked for in a text. None wherever it is in doubt whether the template does more,
    as for one that measures a text, or compares two of them.
    """
    flow = _Flow(tree)
    try:
        known = None
        while known != flow.kinds:
            known, flow.searches = dict(flow.kinds), []
            flow.kind_of(tree)
    except _Reacts:
        return None
    return flow.searches


class _Flow:
    def __init__(self, tree: nodes.Template) -> None:
        self.macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
        self.searches: list[tuple[Use, nodes.Node]] = []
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
                kind = self._item_of(node.node)
                return _Kind.TEXT if kind == _Kind.HOLDER and not _is_place(node.arg) else kind  # it may be "content"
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
        return _Kind.ITEM if kind == _Kind.TEXT and _name_of(node) not in _SPLITS else kind

    def _compare(self, node: nodes.Compare) -> None:
        left, operator, right = node.expr, node.ops[0].op, node.ops[0].expr
        if len(node.ops) > 1:
            _refuse_if(self._most(node.iter_child_nodes()) != _Kind.FIXED)
        elif isinstance(left, nodes.Filter) and left.name == "length" and getattr(right, "value", None) in (0, 1):
            self._most(left.iter_child_nodes())  # no text is empty, and a probe has one character
        elif operator in ("in", "notin") and not isinstance(right, nodes.List | nodes.Tuple):
            _refuse_if(self.kind_of(left) != _Kind.FIXED)
            searched = self.kind_of(right)
            if searched >= _Kind.TEXT:
                self.searches.append((Use.AS_A_KEY if searched == _Kind.ITEM else Use.ANYWHERE, left))
        else:
            least, most = sorted([self.kind_of(left), self.kind_of(right)])
            is_order = operator not in ("eq", "ne", "in", "notin")
            is_inside = most == _Kind.ITEM and getattr(right, "value", None) != ""
            _refuse_if(least != _Kind.FIXED or is_inside or (is_order and most != _Kind.FIXED))
            if most != _Kind.FIXED:
                self.searches.append((Use.AT_AN_EDGE, left if self.kind_of(left) == _Kind.FIXED else right))

    def _call(self, call: nodes.Call | nodes.Filter) -> _Kind:
        name, owner = _name_of(call), call.node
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
        if name in _USES:
            self._note_search(name, call)
        if name == "map":  # of an attribute, since a filter might do anything
            _refuse_if(bool(call.args))
            return max(own, _Kind.TEXT)
        if name in _SEARCHES:
            _refuse_if(own == _Kind.ITEM)
            return _Kind.FIXED
        if name in _TO_TEXT:
            return max(own, given, _Kind.TEXT)
        _refuse_if(own != _Kind.HOLDER or name not in ("length", "count", "reverse", "keys"))
        return own if name == "reverse" else _Kind.FIXED

    def _note_search(self, name: str, call: nodes.Call | nodes.Filter) -> None:
        sought = [argument for argument in call.args[:1] if getattr(argument, "value", "") is not None]
        _refuse_if(not sought and (_USES[name] != Use.STRIPPED or bool(call.kwargs) or call.dyn_args is not None))
        use = _USES[name] if len(call.args) == 1 else Use.ANYWHERE  # further arguments may say where to look
        self.searches += [(use, argument) for argument in sought]


def _is_place(index: nodes.Node) -> bool:
    """Whether an index is surely a number or a slice, and so no key of a message."""
    if isinstance(index, nodes.Add):
        return _is_place(index.left) or _is_place(index.right)
    is_of_the_loop = isinstance(index, nodes.Getattr) and getattr(index.node, "name", "") == "loop"
    return is_of_the_loop or isinstance(index, nodes.Const | nodes.Slice | nodes.Sub | nodes.Neg)


def _name_of(call: nodes.Node) -> str:
    """That of the filter, method or function. It is empty for any other node."""
    if isinstance(call, nodes.Filter):
        return call.name
    return getattr(call.node, "attr", getattr(call.node, "name", "")) if isinstance(call, nodes.Call) else ""


def _as_text(kind: _Kind) -> _Kind:
    return _Kind.FIXED if kind == _Kind.FIXED else _Kind.TEXT


def _refuse_if(condition: bool) -> None:
    if condition:
        raise _Reacts
