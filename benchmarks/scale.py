"""Time and heap as the data grows, Ray against whole-set packing, and more than 2^31 tokens from disk."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from common import SMOL, in_new_process, load_chats, log_normal, on_disk, parser, print_table, timed, with_peak_heap
from datasets import Dataset, concatenate_datasets
from datasets.table import MemoryMappedTable

import hf_packing as hp


def encode_and_pack(places: list[str] | None, copies: int) -> list[Any]:
    template = hp.ChatTemplate(SMOL)
    with on_disk(concatenate_datasets([load_chats(places)] * copies)) as rows:
        seconds, heap, packs = with_peak_heap(lambda: len(hp.encode(rows, template).pack(2048)))
        return [len(rows), seconds, round(heap), packs]


def pack_huge(tokens: int) -> list[Any]:
    offsets = np.append(0, np.cumsum(log_normal(1000, 7, 0.5, 8192))).astype(np.int32)
    batch = pa.record_batch({"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))})
    copies = -(-tokens // int(offsets[-1]))
    with tempfile.TemporaryDirectory() as folder:
        with pa.ipc.new_stream(path := str(Path(folder, "rows.arrow")), batch.schema) as writer:
            for _ in range(copies):
                writer.write_batch(batch)
        rows = Dataset(MemoryMappedTable.from_file(path), fingerprint="huge")
        seconds, heap, packed = with_peak_heap(lambda: rows.pack(8192, position_ids=False))
        total = sum(int(chunk.values.to_numpy().sum(dtype=np.int64)) for chunk in packed.data["input_ids"].chunks)
        return [len(rows), hp.report(packed).tokens, seconds, round(heap), total == copies * sum(range(offsets[-1]))]


def examples(packed: Dataset) -> list[int]:
    return sorted(
        hash((row["input_ids"].tobytes(), row["labels"].tobytes())) for row in hp.unpack(packed).with_format("numpy")
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--chats", nargs="*", help="files or Hub names")
    options.add_argument("--huge", action="store_true", help="also pack 2.2 billion tokens, which needs 18 GB of disk")
    args = options.parse_args()
    rows = [in_new_process(encode_and_pack, args.chats, copies) for copies in (1, 10)]
    print_table(
        ["rows", "seconds", "heap growth, MB", "packs", "time against 1x"],
        [[*row, f"{row[1] / rows[0][1]:.1f}x"] for row in rows],
    )

    with tempfile.TemporaryDirectory() as folder, on_disk(concatenate_datasets([load_chats(args.chats)] * 10)) as chats:
        chats.to_parquet(file := Path(folder, "chats.parquet"))
        seconds, whole = timed(lambda: hp.encode(chats, hp.ChatTemplate(SMOL), num_proc=2).pack(2048))
        ray_seconds, report = timed(lambda: hp.pack_on_ray(file, hp.ChatTemplate(SMOL), 2048, Path(folder, "out")))
        same = examples(hp.load_packed(Path(folder, "out"), split="train", cache_dir=folder)) == examples(whole)
        on_ray = [
            "Ray, local, with its start-up",
            ray_seconds,
            f"{report.packs:,} ({report.packs / len(whole) - 1:+.3%})",
            same,
        ]
        print_table(
            [f"{len(chats):,} chats", "seconds", "packs", "the same examples"],
            [["whole-set", seconds, len(whole), ""], on_ray],
        )
    if args.huge:
        sizes = [in_new_process(pack_huge, tokens) for tokens in (220_000_000, 2_200_000_000)]
        print_table(["rows", "tokens", "seconds", "heap growth, MB", "sum of ids right"], sizes)
