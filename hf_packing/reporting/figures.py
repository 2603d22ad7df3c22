"""From a ledger of written rows to a ``Report``. A record adds what was lost, while it still describes those rows."""

from collections import Counter
from dataclasses import replace

import numpy as np

from hf_packing.core.errors import SetupError
from hf_packing.core.ledger import Ledger
from hf_packing.core.schema import TARGET
from hf_packing.core.stamp import declared_by
from hf_packing.planning.bounds import lower_bound
from hf_packing.planning.patterns import Histogram
from hf_packing.planning.recipe import UNITS
from hf_packing.reporting.report import PADDED_BATCH_SIZE, Report
from hf_packing.stored.checkpoint import Progress
from hf_packing.stored.description import MIXTURE
from hf_packing.stored.migrations import Stored
from hf_packing.stored.record import Record
from hf_packing.tables.measure import COMPUTED
from hf_packing.tables.shares import totals_by_source

_CHANGED = "The rows have changed since they were made, so what was dropped then is not shown."
_NO_RECORD = "These rows carry no record of what was dropped; hp.push_to_hub and hp.load_packed keep it."


def report_of_packs(written: Ledger, records: list[Record], max_length: int | None = None) -> Report:
    """``max_length`` stands in for that of the records. Raises ``SetupError`` if a pack is longer."""
    record, notes = _matching(written, records)
    # Options stay true of the rows that are left, as long as all came from the same ones.
    first = records[0].options if records else {}
    options = {name: value for name, value in first.items() if all(r.options.get(name) == value for r in records)}
    if max_length is not None and max_length < written.longest_row:
        raise SetupError(f"max_length={max_length}, but a pack has {written.longest_row} tokens")
    limit = max_length
    if limit is None and written.longest_row <= (options.get("max_length") or 0):
        limit = options.get("max_length")
    figures = _pack_figures(written.totals, limit, options.get("max_target_length"))
    if record and limit == options.get("max_length") and "lower_bound" in record.facts:
        figures["lower_bound"] = record.facts["lower_bound"]
        if record.facts.get("note"):
            notes.append(record.facts["note"])
    elif limit and COMPUTED in written.totals:
        figures["lower_bound"] = None  # other packs might share more
    elif limit:
        figures["lower_bound"] = lower_bound(written.lengths, limit, options.get("max_examples"))
    else:
        notes.append("Pass max_length to hp.report for the fill and the bound.")
    lost = losses(record.ledger) if record else {}
    return Report(**figures, **lost, padded_fill=_padded_fill(written.lengths), notes=notes)


def report_of_batches(written: Ledger, records: list[Record]) -> Report:
    record, notes = _matching(written, records)
    return Report(**_batch_figures(written.totals, record), **(losses(record.ledger) if record else {}), notes=notes)


def report_of_rows(read: Ledger) -> Report:
    """Of encoded rows."""
    return Report(read.totals["examples"], read.totals["tokens"], read.totals["trained_tokens"], **losses(read))


def report_so_far(progress: Progress) -> Report:
    """Of a packed or bucketed stream."""
    options, totals = progress.record.options, progress.record.ledger.totals
    notes = ["Counts cover this process's latest pass. It cannot see DataLoader workers, other ranks or later steps."]
    if not progress.ended:
        notes.append("The pass has not ended: rows and drops include those that wait in the buffer.")
    if options["transform"] == "bucket":
        figures = _batch_figures(totals, progress.record)
    else:
        figures = _pack_figures(totals, options["max_length"], options.get("max_target_length"))
        if not options.get("share_prefixes"):
            figures["lower_bound"] = -(-totals["tokens"] // options["max_length"])
    report = Report(**figures, **losses(progress.record.ledger), notes=notes)
    return with_sources(report, totals, progress.record.facts.get(MIXTURE))


def losses(ledger: Ledger) -> Stored:
    """The fields of a report that account for the input."""
    return {name: value for name, value in ledger.of_input().items() if name not in ("stamps", "mixed_tokens")}


def with_sources(report: Report, totals: Counter[str], mixture: Stored | None) -> Report:
    """The rows show each source's tokens, whatever has been dropped since. ``mixture`` adds what was asked for."""
    counts = {unit: totals_by_source(totals, unit) for unit in UNITS}
    if not counts["tokens"]:
        return report
    account = mixture or {"by": "tokens", "sources": {}, "notes": []}
    counted = counts[account["by"]]
    sources = {
        name: {
            **{unit: counts[unit].get(name, 0) for unit in UNITS},
            "share": counted.get(name, 0) / max(1, sum(counted.values())),
            **account["sources"].get(name, {"asked_share": None, "passes": None}),
        }
        for name in {**account["sources"], **counted}
    }
    ignored = sorted({*(report.ignored or ()), *account.get("ignored", ())}) or report.ignored
    notes = ["The shares are of trained tokens."] if account["by"] == "trained_tokens" else []
    return replace(report, sources=sources, ignored=ignored, notes=[*report.notes, *notes, *account["notes"]])


def _matching(written: Ledger, records: list[Record]) -> tuple[Record | None, list[str]]:
    """The record that describes these rows, or else a note that says why none does."""
    if len(records) == 1 and records[0].checksum == written.totals["checksum"]:
        return records[0], []
    return None, [_CHANGED if records else _NO_RECORD]


def _pack_figures(totals: Counter[str], limit: int | None, target_limit: int | None) -> Stored:
    packs = totals["rows"]
    return {
        **{name: totals[name] for name in ("examples", "tokens", "trained_tokens")},
        "packs": packs,
        "max_length": limit,
        COMPUTED: totals.get(COMPUTED),
        "fill": totals.get(COMPUTED, totals["tokens"]) / max(1, packs * limit) if limit else None,
        "target_tokens": totals["target_tokens"] or None,
        "target_fill": totals["target_tokens"] / max(1, packs * target_limit) if target_limit else None,
    }


def _batch_figures(totals: Counter[str], record: Record | None) -> Stored:
    figures: Stored = {"examples": totals["examples"], "batches": totals["rows"], "fillers": totals["fillers"]}
    if totals["slots"]:
        used, slots = totals["tokens"], totals["slots"]
        stamps = record.ledger.stamps if record else []
        if totals["unlike_lengths"] or any(TARGET in declared_by(stamp).sequences for stamp in stamps):
            used, slots = used + totals["label_tokens"], slots + totals["label_slots"]
            figures["target_tokens"] = totals["label_tokens"]
        figures |= {"tokens": totals["tokens"], "trained_tokens": totals["trained_tokens"], "padding": 1 - used / slots}
    if record and record.facts.get("crop_count"):
        figures["crop"] = record.facts["crop_sum"] / record.facts["crop_count"]
    return figures


def _padded_fill(histogram: Histogram) -> float | None:
    """The mean length over the expected longest of a batch drawn with replacement."""
    if not histogram:
        return None
    lengths, counts = np.array(sorted(histogram.items()), np.float64).T
    all_within = (np.cumsum(counts) / counts.sum()) ** PADDED_BATCH_SIZE
    return float(np.average(lengths, weights=counts) / (lengths * np.diff(all_within, prepend=0)).sum())
