"""Turns, and the stretches that a row switches off, as spans of text that are trained or not."""

from collections.abc import Collection

from hf_packing.core.errors import RowError
from hf_packing.templates.chat.anchors import Anchor
from hf_packing.templates.chat.messages import UNTRAINED, Message
from hf_packing.templates.chat.turns import Turn
from hf_packing.templates.tokenizing.engine import Span


def labelled_spans(
    text: str,
    turns: list[Turn],
    anchors: list[Anchor] | None,
    messages: list[Message],
    trained: Collection[int],
    everything: bool,
) -> tuple[list[Span], list[float]]:
    """The spans in order, and the weight of each. The text between them is trained only with ``everything``."""

    def weight(turn: Turn) -> float:
        return float(messages[turn.message].get("weight", 1)) if turn.message in trained else 0.0

    turns = [t for t in turns if t.start < t.stop and (t.is_answer or (everything and weight(t) != 1))]
    holes = [hole for anchor in anchors or () for hole in _holes(text, anchor, messages[anchor.mark.message])]
    if not holes:
        return [(turn.start, turn.stop) for turn in turns], list(map(weight, turns))
    pieces = [(hole, 0.0) for hole in holes]
    for turn in turns:
        start = turn.start
        for hole_start, hole_stop in holes:
            if turn.start <= hole_start < turn.stop:
                pieces.append(((start, hole_start), weight(turn)))
                start = hole_stop
        pieces.append(((start, turn.stop), weight(turn)))
    pieces = sorted(piece for piece in pieces if piece[0][0] < piece[0][1])
    return [span for span, _ in pieces], [weight for _, weight in pieces]


def _holes(text: str, anchor: Anchor, message: Message) -> list[Span]:
    """Where the untrained stretches of one text lie in the rendering."""
    mark = anchor.mark
    stretches = [item for item in message.get(UNTRAINED, ()) if (item.key, item.part) == (mark.key, mark.part)]
    if not stretches:
        return []
    if text[anchor.start : anchor.stop] != mark.text.strip():
        raise RowError("template rewrites a text that is only partly trained: switch the whole message on or off")
    # The anchor leaves out the white space around the text, which the template may have trimmed.
    origin = anchor.start - (len(mark.text) - len(mark.text.lstrip()))
    is_whole = origin >= 0 and text.startswith(mark.text, origin)
    low, high = (origin, origin + len(mark.text)) if is_whole else (anchor.start, anchor.stop)
    holes = [(max(low, origin + item.start), min(high, origin + item.stop)) for item in stretches]
    return [(start, stop) for start, stop in holes if start < stop]
