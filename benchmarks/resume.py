"""Runs that are killed on two ranks and resumed on three, and on one, against the unbroken run."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import log_normal, parser, print_table
from datasets import Dataset, concatenate_datasets
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--examples", type=int, default=1500, help="at least 500")
options.add_argument("--as-rank", help="used by the benchmark itself")
args = options.parse_args()

PACK_LENGTH, PACKS_IN_A_STEP, SAVED, KILLED = 256, 6, 5, 7
#: The first two tokens of an example are its number, in this base.
BASE = 512
KINDS = ("Dataset", "stream", "mixture")
encoded = Counter[str]()


def encode(row: dict[str, Any]) -> dict[str, Any]:
    encoded["rows"] += 1
    rest = np.random.default_rng(row["number"]).integers(BASE, size=row["length"])
    return {"input_ids": [*divmod(row["number"], BASE), *rest.tolist()]}


def data_of(kind: str) -> Any:
    """The shards are of unequal sizes, and one source of the mixture is a single shard."""
    rows = Dataset.from_dict({"number": range(args.examples), "length": log_normal(args.examples, 3.3, 0.6, 200)})
    if kind == "Dataset":
        return Dataset.from_list(list(map(encode, rows))).pack(PACK_LENGTH)
    edges = [args.examples * percent // 100 for percent in (0, 3, 30, 40, 60, 100)]
    shards = [rows.select(range(*edges[n : n + 2])).to_iterable_dataset() for n in range(5)]
    if kind == "stream":
        return hp.encode(concatenate_datasets(shards), encode).pack(PACK_LENGTH, buffer_size=100)
    sources = {"a": hp.encode(concatenate_datasets(shards[:4]), encode), "b": hp.encode(shards[4], encode)}
    return hp.mix(sources, {"a": 3, "b": 2}, max_passes=1).pack(PACK_LENGTH, buffer_size=100)


class Ends(TrainerCallback):
    """Ends a stream's run with its first epoch. With ``kill``, it ends the process."""

    def __init__(self, is_stream: bool, kill: bool) -> None:
        self.is_stream, self.kill = is_stream, kill

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self.kill and state.global_step == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        control.should_training_stop |= self.is_stream


def train(kind: str, folder: Path, checkpoint: str | None, kill: bool) -> None:
    """On one rank. The numbers of each step's examples are written down before it is trained."""
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=BASE, **sizes))
    length = {"num_train_epochs": 2} if kind == "Dataset" else {"max_steps": args.examples}
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PACKS_IN_A_STEP // ranks}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 1, "save_steps": SAVED}
    arguments = TrainingArguments(str(folder), optim="sgd", learning_rate=0.1, **length, **batches, **quiet)
    trainer = Trainer(model, arguments, train_dataset=data_of(kind), callbacks=[Ends(kind != "Dataset", kill)])
    get_batches = trainer.get_batch_samples

    def watched(*arguments: Any) -> Any:
        batches, items = get_batches(*arguments)
        real = [batch for batch in batches if (batch["labels"] != -100).any()]
        starts = [(batch["input_ids"][0], (batch["position_ids"][0] == 0).nonzero()[:, 0]) for batch in real]
        numbers = [number for ids, at in starts for number in (ids[at] * BASE + ids[at + 1]).tolist()]
        with open(folder / f"steps_{rank}.jsonl", "a") as steps:
            print(json.dumps(numbers), file=steps)
        return batches, items

    trainer.get_batch_samples = watched
    encoded.clear()
    trainer.train(checkpoint)
    trainer.save_model(), trainer.save_state()
    (folder / f"encoded_{rank}").write_text(str(encoded["rows"]))


def run(kind: str, folder: Path, ranks: int, checkpoint: Path | None = None, kill: bool = False) -> Path:
    folder.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
    group |= {"LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": 1}
    task = json.dumps([kind, str(folder), checkpoint and str(checkpoint), kill])
    command, processes = [sys.executable, __file__, "--examples", str(args.examples), "--as-rank", task], []
    for rank in range(ranks):
        own = {name: str(value) for name, value in (group | {"RANK": rank, "LOCAL_RANK": rank}).items() if ranks > 1}
        with open(folder / f"log_{rank}", "w") as log:
            processes.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
    codes = [process.wait() for process in processes]
    if -signal.SIGKILL not in codes if kill else any(codes):
        sys.exit("".join(path.read_text() for path in folder.glob("log_*")))
    return folder


def examples_in(folder: Path, steps: int | None = None) -> Counter[int]:
    lines = [line for path in folder.glob("steps_*") for line in path.read_text().splitlines()[:steps]]
    return Counter(number for line in lines for number in json.loads(line))


def differences(folder: Path, unbroken: Path) -> list[str]:
    """The largest in a step's loss, and in a final weight."""
    states = [json.loads((each / "trainer_state.json").read_text()) for each in (folder, unbroken)]
    losses = np.array([[log["loss"] for log in state["log_history"] if "loss" in log] for state in states])
    found, expected = (load_file(each / "model.safetensors") for each in (folder, unbroken))
    largest = max(float((found[name] - expected[name]).abs().max()) for name in expected)
    return [f"{np.abs(losses[0] - losses[1]).max():.0e}", f"{largest:.0e}"]


def rows_for(kind: str, root: Path) -> list[list[object]]:
    unbroken, killed = run(kind, root / "unbroken", 2), run(kind, root / "killed", 2, kill=True)
    expected, rows = Counter(dict.fromkeys(range(args.examples), 2 if kind == "Dataset" else 1)), []
    for name, ranks in [("2, unbroken", 2), ("2, then 3", 3), ("2, then 1", 1)]:
        folder = unbroken if ranks == 2 else run(kind, root / name, ranks, killed / f"checkpoint-{SAVED}")
        found = examples_in(folder) + examples_in(killed, 0 if ranks == 2 else SAVED)
        counts = [found.total(), (expected - found).total(), (found - expected).total()]
        work = [int(path.read_text()) for path in folder.glob("encoded_*")]
        same = differences(folder, unbroken) if kind == "Dataset" and ranks != 2 else ["", ""]
        rows.append([kind, name, *counts, *same, f"{max(work) / sum(work):.0%}" if kind == "mixture" else ""])
    return rows


if args.as_rank:
    kind, folder, checkpoint, kill = json.loads(args.as_rank)
    train(kind, Path(folder), checkpoint, kill)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)  # a normal exit can abort, if one of gloo's threads is still running
with tempfile.TemporaryDirectory() as root:
    header = ["data", "ranks", "examples trained", "lost", "repeated", "losses differ by", "weights differ by"]
    table = [row for kind in KINDS for row in rows_for(kind, Path(root, kind))]
    print_table([*header, "encoded by the busiest rank"], table)
