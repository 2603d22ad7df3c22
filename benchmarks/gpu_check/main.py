"""Checks hf_packing's results on one GPU, times it beside TRL, and prints a report to paste. Nothing is downloaded."""

import argparse
import os
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from gpu_check.worker import Outcome, Status, Worker

#: In the order of their worth, since time may run out. Flex attention spends most of its own on compiling.
ATTENTIONS = ("sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4", "eager", "flex_attention")
#: TRL 1.20's DPO takes `padding_free` only to switch it off, and its GRPO has no such option.
RUNS = {"SFT": ("padded", "padding-free", "prepared"), "DPO": ("padded", "prepared"), "GRPO": ("padded", "prepared")}
#: The model, the batch, and whether the layers are checkpointed.
CASES = [
    ("decoder", "packs", False),
    ("decoder", "packs", True),
    ("decoder", "tree", True),
    ("decoder", "padded", False),
]
SDPA_CASES = [("encoder", "packs", True), ("hybrid", "packs", False), ("hybrid", "tree", True)]
PROGRESS = {"machine.describe": "Starting", "results.why_unusable": "Trying", "results.compare": "Checking"}
PROGRESS |= {"speed.measure": "Timing"}
#: Shares of the whole time: for one row, and for all results where speeds follow.
ROW_SHARE, RESULTS_SHARE = 0.2, 0.55
INSTALL = 'In the environment that you train in, run this in the checkout: pip install ".[torch]" "trl>=1.20,<1.21"'


def main(arguments: list[str] | None = None) -> int:
    """0 if all that ran is right, 1 if a row is wrong or crashed or none ran, and 2 if it cannot start."""
    start, options = time.monotonic(), _parser().parse_args(arguments)
    if missing := [name for name in ("torch", "transformers", "datasets", "accelerate", "trl") if not find_spec(name)]:
        return _refuse(f"{sys.executable} has no {', '.join(missing)}. {INSTALL}")
    _set_environment(options.device)
    seconds = 60 * options.minutes
    with closing(Worker()) as worker:

        def run(function: str, *case: Any, share: float = 1.0) -> Outcome:
            began = time.monotonic()
            outcome = worker.run(function, *case, seconds=ROW_SHARE * seconds, deadline=start + share * seconds)
            words = [PROGRESS[function], *(word for word in case if isinstance(word, str))]
            print(f"{' '.join(words)}: {outcome.status}, {time.monotonic() - began:.1f} s", file=sys.stderr)
            return outcome

        described = run("machine.describe")
        if reason := _why_not(described, options.device):
            return _refuse(reason)
        from gpu_check.report import Report  # it needs what has only now been found to be installed

        machine, usable, share = described.value, [], RESULTS_SHARE if options.trainers else 1.0
        report = Report(machine)
        for attention in (name for name in ATTENTIONS if name in options.attention):
            if attention in machine["absent"]:
                report.skip(attention, machine["absent"][attention])
                continue
            trial = run("results.why_unusable", attention, share=share)
            if reason := trial.value or trial.error:
                report.skip(attention, f"it fails here without hf_packing: {reason}")
                continue
            usable.append(attention)
            for case in CASES + SDPA_CASES * (attention == "sdpa"):
                report.add_result(attention, *case, run("results.compare", attention, *case, share=share))
        for attention in usable:
            for trainer in dict.fromkeys(options.trainers):
                runs = {
                    way: run("speed.measure", attention, trainer, way, machine["workload"]) for way in RUNS[trainer]
                }
                report.add_speeds(attention, trainer, runs)
    report.show(time.monotonic() - start)
    return 0 if report.has_passed else 1


def _parser() -> argparse.ArgumentParser:
    def minutes(text: str) -> float:
        if not 0 < float(text) <= 24 * 60:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most a day, got {text}")
        return float(text)

    parser = argparse.ArgumentParser("check_gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cuda is the first visible card")
    parser.add_argument("--attention", nargs="+", default=ATTENTIONS, choices=ATTENTIONS, help="by default all")
    parser.add_argument("--trainers", nargs="*", default=list(RUNS), choices=list(RUNS), help="those to time, if any")
    parser.add_argument("--minutes", type=minutes, default=9.5, help="after which no row runs (default: 9.5)")
    return parser


def _set_environment(device: str) -> None:
    """For the worker. With several cards in sight, a trainer would use them all."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = card if device == "cuda" else "-1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop


def _why_not(described: Outcome, device: str) -> str | None:
    if described.status != Status.DONE:
        advice = f". {INSTALL}" if described.error.startswith(("ModuleNotFoundError", "ImportError")) else ""
        return f"{described.error or described.status}{advice}"
    if device == "cuda" and not described.value["has_card"]:
        return (
            f"torch {described.value['torch']} finds no GPU. It needs a build of torch for CUDA, a driver for that "
            "build, and a card that CUDA_VISIBLE_DEVICES does not hide. `--device cpu` runs small without one."
        )
    return None


def _refuse(reason: str) -> int:
    print(f"check_gpu cannot start: {reason}", file=sys.stderr)
    return 2
