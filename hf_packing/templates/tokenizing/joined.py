"""Many texts, and their tokens, each in one flat array."""

from typing import NamedTuple

import numpy as np

from hf_packing.core.ragged import Flags, Ints, Numbers


class JoinedTexts(NamedTuple):
    """Text ``i`` is ``data[edges[i]:edges[i + 1]]``, in UTF-8."""

    data: bytes
    edges: Ints
    #: A start and a stop for each span, in bytes from the start of its text.
    spans: Ints
    #: The text of each span.
    owners: Ints


class JoinedTokens(NamedTuple):
    """The ids of text ``i`` are ``ids[edges[i]:edges[i + 1]]``."""

    ids: Numbers
    edges: Ints
    #: A start and a stop for each span, in tokens from the start of its text. A token that overlaps a span is in it.
    spans: Ints
    #: Whether each text's tokens add up to it. If not, neither they nor their spans may be used.
    adds_up: Flags


def located(texts: JoinedTexts, ids: Numbers, edges: Ints, token_ends: Ints) -> JoinedTokens:
    """The texts' spans among their tokens. ``token_ends`` counts the bytes that the ids spell."""
    spelled = np.append(0, token_ends)[edges]
    adds_up = (np.diff(spelled) == np.diff(texts.edges)) & (np.diff(edges) > 0)
    starts, stops = texts.spans.T + spelled[texts.owners]
    firsts = token_ends.searchsorted(starts, "right") - edges[texts.owners]
    lasts = np.maximum(token_ends.searchsorted(stops, "left") - edges[texts.owners], 0)
    return JoinedTokens(ids, edges, np.column_stack([firsts, lasts + 1]), adds_up)
