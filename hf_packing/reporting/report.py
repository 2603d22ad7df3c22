"""``Report``, and how it is shown."""

import html
import json
from dataclasses import asdict, dataclass, field, fields

from hf_packing.core.errors import printable
from hf_packing.stored.migrations import Stored, known_and_unknown

#: ``padded_fill`` describes random batches of this many examples.
PADDED_BATCH_SIZE = 16


@dataclass(frozen=True, repr=False)
class Report:
    """The account of a dataset. A figure is None where it does not apply or cannot be known."""

    examples: int
    tokens: int | None = None
    trained_tokens: int | None = None
    packs: int | None = None
    max_length: int | None = None
    #: The share of ``packs * max_length`` that holds tokens.
    fill: float | None = None
    #: No packing of these examples can have fewer packs.
    lower_bound: int | None = None
    #: What ``fill`` would be in random batches of 16, each padded to its longest example.
    padded_fill: float | None = None
    target_tokens: int | None = None
    target_fill: float | None = None
    batches: int | None = None
    fillers: int | None = None
    #: The share of a bucketed dataset's padded batches that is padding or fillers.
    padding: float | None = None
    #: The mean share of an image that its bucket cuts off.
    crop: float | None = None
    #: Rows read, before any was dropped or split.
    rows: int | None = None
    dropped: dict[str, int] | None = None
    #: The first few row numbers for each reason, from 0.
    dropped_rows: dict[str, list[int]] | None = None
    truncated_tokens: int | None = None
    rows_with_markers: int | None = None
    notes: list[str] = field(default_factory=list)
    #: The columns and keys that never reached the ids.
    ignored: list[str] | None = None
    #: Earlier turns whose reasoning the chat template left out.
    stripped_reasoning: int | None = None
    #: Trained turns that the chat template does not end with a stop token, and that were given one.
    added_stop_tokens: int | None = None
    #: Of packs that share prefixes: how many of the stored ``tokens`` a prepared model computes. ``fill`` is by these.
    computed_tokens: int | None = None
    #: For each source of a mixture: its ``tokens`` and ``trained_tokens`` in these rows, its ``share`` of the unit that
    #: was mixed by, the ``asked_share``, and the ``passes`` over it, which a stream knows once the first has ended.
    sources: dict[str, Stored] | None = None

    def to_dict(self) -> Stored:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def lines(self) -> list[tuple[str, str]]:
        """Label and text for each line. The texts may quote a dataset, so escape them for where they go."""
        lines = [("examples", f"{self.examples:,}" + (f" from {self.rows:,} rows" if self.rows is not None else ""))]
        if self.packs is not None:
            lines += [("packs", self._packs(self.packs)), ("fill", self._fill())]
        if self.batches is not None:
            lines.append(
                ("batches", f"{self.batches:,}" + (f", with {self.fillers:,} fillers" if self.fillers else ""))
            )
        shares = {"padding": self.padding, "crop": self.crop}
        lines += [(name, f"{share:.2%}") for name, share in shares.items() if share is not None]
        if self.tokens is not None:
            targets = f" and {self.target_tokens:,} in targets" if self.target_tokens else ""
            lines.append(("tokens", f"{self.tokens:,}{targets}, {self.trained_tokens:,} trained"))
        if self.computed_tokens and self.tokens:
            fewer = self.tokens / self.computed_tokens
            lines.append(("computed", f"{self.computed_tokens:,} tokens with prefixes shared, {fewer:.1f}x fewer"))
        for number, (name, source) in enumerate((self.sources or {}).items()):
            lines.append(("" if number else "sources", f"{name}: {_source(source)}"))
        lines += self._losses()
        if self.rows_with_markers:
            lines.append(("markers", f"{self.rows_with_markers:,} rows contain the template's markers; see markers="))
        if self.ignored:
            lines.append(
                (
                    "ignored",
                    f"{', '.join(self.ignored)} (not shown to the model; see ignore_columns= and keep_columns=)",
                )
            )
        if self.stripped_reasoning:
            lines.append(("reasoning", f"left out of {self.stripped_reasoning:,} earlier turns; see per_turn="))
        if self.added_stop_tokens:
            lines.append(("stops", f"a stop token was added to {self.added_stop_tokens:,} turns that had none"))
        return [(label, printable(text)) for label, text in [*lines, *(("note", note) for note in self.notes)]]

    def _packs(self, packs: int) -> str:
        text = f"{packs:,}" + (f" of up to {self.max_length:,} tokens" if self.max_length else "")
        if self.lower_bound is None or not packs:
            return text
        gap = packs - self.lower_bound
        return f"{text} ({f'within {gap:,} of optimal' if gap > 0 else 'optimal'})"

    def _fill(self) -> str:
        if self.fill is None:
            return "unknown"
        text = f"{self.fill:.2%}" + (f", targets {self.target_fill:.2%}" if self.target_fill is not None else "")
        if self.padded_fill and not self.computed_tokens:
            text += (
                f" (random padded batches of {PADDED_BATCH_SIZE}: {self.padded_fill:.0%},"
                f" which is {1 / self.padded_fill:.1f}x the tokens to compute)"
            )
        return text

    def _losses(self) -> list[tuple[str, str]]:
        if self.dropped is None:
            return [("dropped", "unknown")]
        lines = [("dropped", f"{sum(self.dropped.values()):,}")]
        for reason, count in sorted(self.dropped.items(), key=lambda item: -item[1]):
            rows = (self.dropped_rows or {}).get(reason, [])
            listed = ", ".join(map(str, rows)) + (", ..." if count > len(rows) else "")
            word = "rows" if count > 1 else "row"
            lines.append(("", f"{count:,} {reason}" + (f" ({word} {listed})" if rows else "")))
        if self.truncated_tokens:
            lines.append(("truncated", f"{self.truncated_tokens:,} tokens"))
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{label:<10}{text}" for label, text in self.lines())

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">'
        rows = (f"<tr>{cell}<b>{label}</b></td>{cell}{html.escape(text)}</td></tr>" for label, text in self.lines())
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _source(source: Stored) -> str:
    text = f"{source['tokens']:,} tokens ({source['trained_tokens']:,} trained), a share of {source['share']:.2%}"
    if source["asked_share"] is None:
        return text
    passes = "in its first pass" if source["passes"] is None else f"{source['passes']:.2f} passes"
    return f"{text} ({source['asked_share']:.2%} asked), {passes}"


def stored_report(stored: Stored) -> Report:
    """From ``to_dict``. Figures that only a later release knows are passed over."""
    known, _ = known_and_unknown(stored, [each.name for each in fields(Report)])
    return Report(**known)
