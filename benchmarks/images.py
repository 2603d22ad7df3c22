"""Chats with images: encoding beside the processor, size and memory, the step time, and a fine-tune of SmolVLM.

The images are generated: a coloured square on a smooth ground, at sizes drawn from a CSV file of widths and heights.
"""

import csv
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import generated_text, in_new_process, medians, on_disk, parser, print_table, timed, with_peak_heap
from datasets import Dataset, Image, List, concatenate_datasets
from PIL import Image as Pillow
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

import hf_packing as hp

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = {"red": (220, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}


def generated_chats(sizes: list[tuple[int, int]], folder: Path, mean_words: int = 0) -> Dataset:
    rng, rows = random.Random(0), []
    for number, size in enumerate(sizes):
        ground = np.random.default_rng(number).integers(90, 160, (size[1] // 8 + 1, size[0] // 8 + 1, 3), np.uint8)
        image, colour, side = Pillow.fromarray(ground).resize(size), rng.choice(list(COLOURS)), min(size) // 2
        image.paste(COLOURS[colour], (side // 2, side // 2, side + side // 2, side + side // 2))
        image.save(folder / f"{number}.jpg", quality=90)
        question = [{"type": "image"}, {"type": "text", "text": "Report."}]
        answer = f"Square: {colour}." + (f" {generated_text(rng, mean_words)}" if mean_words else "")
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        rows.append({"messages": messages, "images": [(folder / f"{number}.jpg").read_bytes()]})
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def by_the_processor(processor: Any, rows: Dataset) -> list[list[int]]:
    texts = [processor.apply_chat_template(messages) for messages in rows["messages"]]
    return [
        processor(text=[text], images=[row["images"]])["input_ids"][0] for text, row in zip(texts, rows, strict=True)
    ]


def heap_for(path: str, copies: int) -> int:
    template = hp.ChatTemplate(AutoProcessor.from_pretrained(SMOLVLM))
    with on_disk(concatenate_datasets([Dataset.load_from_disk(path)] * copies)) as rows:
        return round(with_peak_heap(lambda: rows.encode(template).pack(8192))[1])


def encoding(name: str, rows: Dataset, compared: int) -> list[Any]:
    """The processor runs on the first rows only. Our time includes the start, and the check against the processor."""
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    theirs, expected = timed(partial(by_the_processor, processor, rows.select(range(compared))))
    files = sum(len(image["bytes"]) for images in rows.data["images"].to_pylist() for image in images)
    with on_disk(rows) as stored:
        ours, encoded = timed(lambda: stored.encode(hp.ChatTemplate(processor)))
        assert encoded[:compared]["input_ids"] == expected
        size = Path(encoded.pack(8192).cache_files[0]["filename"]).stat().st_size
    times = [1000 * theirs / compared, 1000 * ours / len(rows)]
    return [name, len(rows), *times, f"{times[0] / times[1]:.0f}x", f"{size / files:.2f}x"]


def step_times(rows: Dataset, repeats: int) -> None:
    """A random model of SmolVLM's kind, whose tower is small beside its language model, as in large models."""
    processor, config = (
        AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512}),
        AutoConfig.from_pretrained(SMOLVLM),
    )
    config.text_config.num_hidden_layers = 2
    config.vision_config.update(
        {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 2}
    )
    encoded = rows.encode(hp.ChatTemplate(processor))
    padded, packed = (AutoModelForImageTextToText.from_config(config, dtype=torch.float32) for _ in range(2))
    pad, collate = hp.PaddingCollator(processor), hp.PackedCollator(packed, processor)
    steps = [list(encoded.select(range(start, start + 8))) for start in range(0, len(encoded), 8)]

    def run(model: Any, collator: Any) -> float:
        return timed(lambda: [model(**collator(step)).loss.backward() for step in steps])[0] / len(steps)

    times = medians({"padded": partial(run, padded, pad), "packed": partial(run, packed, collate)}, repeats)
    padding = 1 - float(np.mean([pad(step)["attention_mask"].float().mean() for step in steps]))
    row = [f"{padding:.0%}", times["padded"], times["packed"], f"{times['padded'] / times['packed']:.2f}x"]
    print_table(["padding", "a padded step of 8, s", "packed, s", "speed"], [row])


def finetune(rows: Dataset, steps: int, folder: str) -> None:
    """The real model, with one tile for each image and the vision tower frozen."""
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    encoded = rows.encode(hp.ChatTemplate(processor))
    held_out, packs = encoded.select(range(4)).pack(200), encoded.select(range(4, len(encoded))).pack(200)
    print(hp.verify(model, packs, processor=processor, num_packs=1, gradients=False))
    sizes = {"max_steps": steps, "per_device_train_batch_size": 1, "learning_rate": 1e-4}
    arguments = TrainingArguments(folder, save_strategy="no", report_to="none", disable_tqdm=True, **sizes)
    trainer = hp.prepare(Trainer(model, arguments, hp.PackedCollator(model, processor), packs, held_out))
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    print_table(
        ["steps", "seconds", "held-out loss before", "after"],
        [[steps, seconds, before, trainer.evaluate()["eval_loss"]]],
    )


def sizes_in(place: str | None, count: int) -> list[tuple[int, int]]:
    rng = random.Random(0)
    if place is None:
        return [(rng.randint(300, 640), rng.randint(300, 640)) for _ in range(count)]
    with open(place) as file:
        return rng.sample([(int(row["width"]), int(row["height"])) for row in csv.DictReader(file)], count)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--sizes", nargs="*", default=[None], help="CSV files with the columns width and height")
    options.add_argument("--rows", type=int, nargs="*", default=[600], help="for each of those files")
    options.add_argument("--parts", nargs="*", default=["encoding", "memory", "steps", "finetune"])
    options.add_argument("--steps", type=int, default=8)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as work:
        make = partial(generated_chats, folder=Path(work))
        if "encoding" in args.parts:
            sets = zip(args.sizes, args.rows, strict=True)
            table = [encoding(Path(place or "generated").stem, make(sizes_in(place, n)), 20) for place, n in sets]
            print_table(["sizes", "rows", "processor, ms a row", "ours", "speed", "packs against the files"], table)
        if "memory" in args.parts:
            make(sizes_in(args.sizes[0], 500)).save_to_disk(f"{work}/rows")
            heaps = [[500 * copies, in_new_process(heap_for, f"{work}/rows", copies)] for copies in (2, 20)]
            print_table(["rows", "heap growth, MB"], heaps)
        if "steps" in args.parts:
            step_times(make(sizes_in(args.sizes[0], 16), mean_words=120), repeats=3)
        if "finetune" in args.parts:
            finetune(make(sizes_in(args.sizes[0], 4 + 2 * args.steps)), args.steps, work)
