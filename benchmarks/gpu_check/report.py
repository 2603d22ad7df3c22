"""The rows' outcomes as Markdown, and the verdict."""

import math
import re
import socket
from collections import Counter
from typing import Any

from common import print_table

from gpu_check.sizes import WARM_UP_STEPS
from gpu_check.worker import Outcome, Status

RIGHT, WRONG = "right", "WRONG"
WAYS = ("padded", "padding-free", "prepared")
#: The way that a prepared trainer is held against, and the share of its time that it may take.
TARGETS = {"SFT": ("padding-free", 1.0), "DPO": ("padded", 0.5), "GRPO": ("padded", 0.5)}
#: Two runs in half precision each have their rounding. Those of other examples would differ by more than 1.
GRADIENT_TOLERANCE = 0.2


class Report:
    def __init__(self, machine: dict[str, Any]) -> None:
        self.machine = machine
        self.results: list[list[str]] = []
        self.speeds: list[list[str]] = []
        self.skipped: list[str] = []
        self.notes: list[str] = []
        self.verdicts: Counter[str] = Counter()

    @property
    def has_passed(self) -> bool:
        return self.verdicts[RIGHT] > 0 and not self.verdicts[WRONG] + self.verdicts[Status.CRASHED]

    def skip(self, attention: str, reason: str) -> None:
        self.skipped.append(f"{attention}: {for_pasting(reason)}")

    def add_result(self, attention: str, kind: str, layout: str, checkpointing: bool, outcome: Outcome) -> None:
        cells, found, verdict = [""] * 6, outcome.value, outcome.status
        if outcome.status == Status.DONE:
            verdict = RIGHT if found["is_right"] else WRONG
            cells = [f"{error:.1e} (limit {found['limits'][name]:.1e})" for name, error in found["errors"].items()]
            cells.append("{:,} of {:,}".format(*found["tokens"]))
            cells.append(", ".join(f"{count} {kernel}" for kernel, count in found["calls"].items()))
            cells.append("" if found["waits"] is None else str(found["waits"]))
        case = [attention, kind, layout + ", checkpointed" * checkpointing]
        self.results.append([*case, self._noted(verdict, outcome), *cells])

    def add_speeds(self, attention: str, trainer: str, outcomes: dict[str, Outcome]) -> None:
        """A way that TRL does not have is not among the `outcomes`."""
        runs = {way: outcome.value for way, outcome in outcomes.items() if outcome.status == Status.DONE}
        for way in WAYS:
            cells = [""] * 5
            if way in runs:
                verdict, compared = self._compared(trainer, way, runs)
                cells = [f"{runs[way]['seconds']:.3f}", f"{runs[way]['megabytes']:,.0f}", *compared]
            elif way in outcomes:
                verdict = outcomes[way].status
            shown = self._noted(verdict, outcomes[way]) if way in outcomes else "TRL has none"
            self.speeds.append([attention, trainer, way, shown, *cells])

    def _compared(self, trainer: str, way: str, runs: dict[str, Any]) -> tuple[str, list[str]]:
        """The verdict, and the cells for the gradients, the time and the target."""
        others = [other for other in WAYS[: WAYS.index(way)] if other in runs]
        if not others:
            return Status.DONE, ["", "", ""]
        expected = runs[others[0]]["gradients"]
        error = math.dist(runs[way]["gradients"], expected) / (math.hypot(*expected) or math.nan)
        ratios = {other: runs[way]["seconds"] / runs[other]["seconds"] for other in others}
        cells = [f"{error:.1e}", ", ".join(f"{ratio:.2f} of {other}" for other, ratio in ratios.items()), ""]
        if way != "prepared":
            return Status.DONE, cells
        rival, most = TARGETS[trainer]
        if self.machine["has_card"] and rival in ratios:
            cells[-1] = f"{most:.2f} of {rival}: {'met' if ratios[rival] <= most else 'missed'}"
        return RIGHT if error <= GRADIENT_TOLERANCE else WRONG, cells

    def _noted(self, verdict: str, outcome: Outcome) -> str:
        self.verdicts[verdict] += 1
        notes = [for_pasting(text) for text in (outcome.error, *outcome.warnings) if text]
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]
        return verdict + "".join(f" (note {self.notes.index(note) + 1})" for note in notes)

    def show(self, seconds: float) -> None:
        machine = self.machine
        print("## hf_packing: check_gpu\n")
        lines = [f"{name.capitalize()}: {machine[name]}" for name in ("device", "versions", "kernels", "precision")]
        print(*(f"- {line}" for line in [*lines, *(f"Skipped {each}" for each in self.skipped)]), "", sep="\n")
        if self.results:
            self._show_results()
        if self.speeds:
            self._show_speeds()
        for number, note in enumerate(self.notes, 1):
            print(f"Note {number}: {note}\n")
        counts = [f"{count} {verdict}" for verdict, count in self.verdicts.items() if verdict != Status.DONE]
        is_whole = not self.verdicts[Status.NO_TIME] + self.verdicts[Status.NO_MEMORY]
        verdict = "FAILED" if not self.has_passed else "Passed" if is_whole else "Passed, but incomplete"
        print(f"**{verdict}** after {seconds:.0f} s: {', '.join(counts) or 'no row ran'}.")
        if self.verdicts[Status.NO_TIME]:
            print("For the rows that were out of time, name fewer in `--attention`, or raise `--minutes`.")

    def _show_results(self) -> None:
        print(
            "### Results\n\nRandom models of two layers, on synthetic examples of 5 to 1,100 tokens. A tree is packs "
            "whose examples share prefixes. Each error is relative to the examples alone in float32, and its limit is "
            "twice what half precision does to them alone."
            + ("\n" if self.machine["has_card"] else " Blocking transfers are counted only on a GPU.\n")
        )
        header = ["Attention", "Model", "Batch", "Result", "Loss", "Logits", "Gradients", "Tokens computed"]
        print_table([*header, "torch's attention calls", "Blocking transfers"], self.results)

    def _show_speeds(self) -> None:
        workload = self.machine["workload"]
        print(
            f"### Speed\n\nA random Llama of {workload.layers} layers, {workload.hidden_size:,} wide, with activation "
            f"checkpointing. A step has {workload.batches_in_step} batches of {workload.sequences_in_batch} sequences. "
            f"{self.machine['data']} GRPO's completions are fixed, and generation is not timed. Steps timed: "
            f"{workload.timed_steps}, after {WARM_UP_STEPS} of warm-up; the time is their median. Memory is one step's "
            "peak, without the weights."
            + (
                "\n"
                if self.machine["has_card"]
                else " On a CPU these times say nothing about speed, and have no target.\n"
            )
        )
        header = ["Attention", "Trainer", "Run", "Result", "Seconds a step", "Peak MB", "Gradients differ by"]
        print_table([*header, "Time", "Target"], self.speeds)


def for_pasting(message: str) -> str:
    """One short line, without the folders of any path or the name of this host."""
    message = re.sub(r"""(?<![\w/:])(?:[A-Za-z]:|~)?[/\\](?:[^\s'"/\\]+[/\\])+""", ".../", " ".join(message.split()))
    message = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", message)
    return message if len(message) <= 300 else f"{message[:300]}..."
