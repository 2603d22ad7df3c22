"""What computing each prefix once saves: TRL's DPO batches, the turns of agent runs, and data with no repeats.

Each case runs forward and backward both ways on the same batches, and compares the gradients.
"""

import copy
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trl
from common import SMOL, generated_text, load_chats, medians, parser, print_table, timed
from datasets import Dataset
from trainees import DEVICE, VOCABULARY, add_model_options, from_sharegpt, in_groups, on_device, random_model, small_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_packing as hp

Batch = dict[str, Any]
#: A model, its batches, and the loss of one.
Way = tuple[torch.nn.Module, list[Batch], Callable[[Batch], torch.Tensor]]
CASES = ("dialogues", "pairs", "agents", "nothing")

options = parser(__doc__)
options.add_argument("--cases", nargs="*", default=CASES, choices=CASES)
options.add_argument("--dialogues", nargs="*", help="chats of several turns: files or Hub names")
options.add_argument("--pairs", help="a file of ShareGPT's preference pairs")
options.add_argument("--agents", help="a file of agent runs")
options.add_argument("--pretrained", help="a real model, in place of the random one")
options.add_argument("--batch", type=int, default=4, help="pairs in a DPO batch")
options.add_argument("--max-length", type=int, help="where TRL cuts a pair")
options.add_argument("--steps", type=int, default=6)
options.add_argument("--runs", type=int, default=2, help="agent runs to time")
options.add_argument("--repeats", type=int, default=3)
add_model_options(options)
args = options.parse_args()
tokenizer, rng, table = AutoTokenizer.from_pretrained(SMOL), random.Random(0), []
SETTINGS = {"bf16": False, "report_to": "none", "gradient_checkpointing": False, "use_cpu": DEVICE == "cpu"}


def new_model() -> torch.nn.Module:
    if args.pretrained:
        return AutoModelForCausalLM.from_pretrained(args.pretrained, dtype=torch.float32).to(DEVICE)
    return random_model(args)


def in_vocabulary(ids: torch.Tensor) -> torch.Tensor:
    return ids if args.pretrained else ids % VOCABULARY


def compare(name: str, before: Way, after: Way, repeats: int = args.repeats) -> None:
    gradients, tokens = {}, {}

    def run(side: str, way: Way) -> float:
        model, batches, loss_of = way
        model.train().zero_grad()
        counts = []
        hook = model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
        seconds, _ = timed(lambda: [step(loss_of, batch) for batch in batches])
        hook.remove()
        gradients[side] = torch.cat([weight.grad.flatten().float() for weight in model.parameters()])
        tokens[side] = sum(counts)
        return seconds

    seconds = medians({"before": partial(run, "before", before), "after": partial(run, "after", after)}, repeats)
    error = float((gradients["after"] - gradients["before"]).norm() / gradients["before"].norm())
    figures = [tokens["before"], tokens["after"], seconds["before"], seconds["after"]]
    table.append([name, *figures, f"{seconds['before'] / seconds['after']:.2f}x", f"{error:.0e}"])
    print(table[-1], flush=True)


def step(loss_of: Callable[[Batch], torch.Tensor], batch: Batch) -> float:
    loss = loss_of(on_device(batch))
    loss.backward()
    return loss.item()  # waits for the device


def compare_trainers(name: str, trainers: list[Any], batches: list[Batch]) -> None:
    hp.prepare(trainers[1])
    compare(name, *((trainer.model, batches, partial(trainer.compute_loss, trainer.model)) for trainer in trainers))


def dpo(name: str, pairs: list[Batch]) -> None:
    def trainer() -> trl.DPOTrainer:
        model = new_model()
        arguments = trl.DPOConfig(tempfile.mkdtemp(), max_length=args.max_length, **SETTINGS)
        return trl.DPOTrainer(model, copy.deepcopy(model), arguments, train_dataset=rows, processing_class=tokenizer)

    rows = Dataset.from_list(rng.sample(pairs, args.steps * args.batch))
    trainers = [trainer(), trainer()]
    batches = list(map(trainers[0].data_collator, in_groups(list(trainers[0].train_dataset), args.batch)))
    compare_trainers(name, trainers, [{**batch, "input_ids": in_vocabulary(batch["input_ids"])} for batch in batches])


def on_packs(packs: Dataset, share: bool | None, **extra: Any) -> Way:
    model = hp.prepare(new_model(), share_prefixes=share)
    trained = sum(label != -100 for labels in packs["labels"] for label in labels)
    batches = [hp.PackedCollator(model)([pack]) for pack in packs]
    return model, batches, lambda batch: model(**batch, num_items_in_batch=trained, **extra).loss


def agents(runs: Dataset) -> None:
    source = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    turns = runs.encode(hp.ChatTemplate(tokenizer, chat_template=source, per_turn=True))
    report = hp.report(turns.pack(16_384, share_prefixes=True))
    print(f"All {len(runs)} runs: {report.tokens:,} tokens stored, {report.computed_tokens:,} computed")
    sample = turns.shuffle(seed=0).select(range(args.runs))
    sample = sample if args.pretrained else sample.map(small_ids)
    flat, shared = sample.pack(16_384), sample.pack(16_384, share_prefixes=True)
    compare("agent turns", on_packs(flat, False, loss_only=True), on_packs(shared, None, loss_only=True), repeats=1)


def nothing_shared() -> None:
    ids = [rng.choices(range(VOCABULARY), k=rng.randint(50, 400)) for _ in range(8)]
    packs = Dataset.from_dict({"input_ids": ids, "labels": ids}).pack(2048)
    compare("packs with no repeats", on_packs(packs, False), on_packs(packs, None), repeats=7 * args.repeats)
    batch, ways = dict.fromkeys(("input_ids", "labels"), torch.randint(VOCABULARY, (8, 256))), []
    for model in (new_model(), hp.prepare(new_model())):
        ways.append((model, [batch], lambda batch, model=model: model(**batch).loss))
    compare("a plain batch with no repeats", *ways, repeats=7 * args.repeats)


def generated_chat(turns: int) -> list[Batch]:
    return [{"role": role, "content": generated_text(rng, 40)} for role in ("user", "assistant") * turns]


def as_pair(chat: list[Batch], other: list[Batch]) -> Batch:
    return {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]}


dialogues = list(load_chats(args.dialogues)["messages"]) if args.dialogues else [generated_chat(4) for _ in range(200)]
if "dialogues" in args.cases:
    dpo("DPO, dialogues", [as_pair(chat, rng.choice(dialogues)) for chat in dialogues])
if "pairs" in args.cases and args.pairs:
    dpo(f"DPO, {Path(args.pairs).stem}", list(map(from_sharegpt, hp.load_rows(args.pairs))))
if "agents" in args.cases:
    generated = [{"messages": generated_chat(15)} for _ in range(20)]
    agents(hp.load_rows(args.agents) if args.agents else Dataset.from_list(generated))
if "nothing" in args.cases:
    nothing_shared()
print_table(["Case", "Tokens before", "After", "Seconds before", "After", "Speed", "Gradients differ by"], table)
