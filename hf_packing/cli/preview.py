"""Rows as text, with the trained tokens set apart by a margin as well as by colour."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from rich.console import Console
from rich.text import Text

from hf_packing.core import columns as c
from hf_packing.core.errors import printable
from hf_packing.core.schema import INPUT, TARGET, TokenSequence
from hf_packing.core.stamp import declared_by
from hf_packing.core.structure import example_edges
from hf_packing.core.types import JsonObject, Tokenizer

LEGEND = "Lines marked `train` carry loss. \\n is a line feed in the text."
_IMAGE = "[image]"


def show_row(console: Console, number: int, row: JsonObject, tokenizer: Tokenizer) -> None:
    has_target = c.TARGET_SEQ_LENGTHS in row or TARGET in declared_by(row.get(c.ENCODED_WITH) or "").sequences
    console.print()
    if not row[c.INPUT_IDS]:
        reason = row.get(c.DROP_REASON) or row.get(c.READ_ERROR) or c.EMPTY
        console.print(Text(f"row {number}: dropped, {printable(reason)}", "bold red"), soft_wrap=True)
        return
    ignored = json.loads(row.get(c.REMARKS) or "{}").get("ignored")
    if ignored:
        console.print(Text(f"row {number}: ignored, {printable(', '.join(ignored))}", "yellow"), soft_wrap=True)
    examples = list(_examples(row, TARGET if has_target else INPUT))
    for index, (ids, labels, marks) in enumerate(examples):
        which = f", example {index + 1} of {len(examples)}" if len(examples) > 1 else ""
        trained = [label for label in labels if label != c.IGNORE]
        console.print(Text(f"row {number}{which}: {len(ids):,} tokens, {len(trained):,} trained", "bold"))
        runs = groupby(zip(ids, marks, labels, strict=False), key=lambda token: token[2] != c.IGNORE)
        parts = [(on, [token[:2] for token in run]) for on, run in runs]
        if has_target:
            parts = [(False, [(token, 0) for token in ids]), (True, [(token, 0) for token in trained])]
        for is_trained, tokens in parts:
            text = _decoded(tokens, tokenizer)
            for line in re.findall(r"[^\n]*\n|[^\n]+", text):
                margin, style = ("train | ", "bold green") if is_trained else ("      | ", "dim")
                styled = Text(printable(line), style)
                for piece in (
                    styled.wrap(console, max(20, console.width - len(margin))) if console.is_terminal else [styled]
                ):
                    console.print(Text(margin) + piece, soft_wrap=True)


def _decoded(tokens: list[tuple[int, int]], tokenizer: Tokenizer) -> str:
    """From ids with their marks in ``image_tokens``. Each image is shown as one word."""
    text = ""
    for mark, run in groupby(tokens, key=lambda token: token[1]):
        ids = [token for token, _ in run]
        if mark == c.IMAGE_START:
            text += _IMAGE * len(ids)
        elif mark != c.IN_IMAGE:
            text += tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return text


def _examples(row: JsonObject, label_sequence: TokenSequence) -> Iterator[tuple[list[int], list[int], list[int]]]:
    def pieces(values: list[int], sequence: TokenSequence) -> list[list[int]]:
        positions = row.get(c.POSITION_IDS) if sequence == INPUT else None
        edges = example_edges(len(values), row.get(sequence.lengths), positions, sequence.lengths)
        return [values[start:stop] for start, stop in pairwise(edges)]

    labels = pieces(row.get(c.LABELS) or row[c.INPUT_IDS], label_sequence)
    marks = pieces(row.get(c.IMAGE_TOKENS) or [0] * len(row[c.INPUT_IDS]), INPUT)
    return zip(pieces(row[c.INPUT_IDS], INPUT), labels, marks, strict=True)
