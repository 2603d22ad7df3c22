"""Whether the fast path gives the plain one's rows, under every chat template that TRL ships. It times nothing.

The plain path is `engine="reference"`: Jinja for every chat, and the tokenizer itself for every text.
"""

import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import SMOL, load_chats, parser, print_table
from datasets import Dataset
from transformers import AutoTokenizer

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--chats", nargs="*", default=[], help="files in any shape that ChatTemplate reads")
options.add_argument("--pairs", nargs="*", default=[], help="files of preference pairs")
options.add_argument("--texts", nargs="*", default=[], help="files of documents, which need no chat template")
args = options.parse_args()

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = [path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem]
TAG = re.compile(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]+\]")


@cache
def load(files: tuple[str, ...]) -> list[Dataset]:
    return [hp.load_rows(file) for file in files]


def compare(kind: Any, tokenizer: Any, datasets: list[Dataset], **settings: Any) -> Counter[str]:
    """Every column is compared: ids, labels, the reason for a failure, and what is reported."""
    templates = [kind(tokenizer, engine=engine, **settings) for engine in ("auto", "reference")]
    counts: Counter[str] = Counter()
    for rows in datasets:
        uncached = {"keep_in_memory": True, "new_fingerprint": "compared", "num_proc": 1}
        fast, plain = (rows.encode(template, **uncached).data.table for template in templates)
        counts.update(rows=len(rows), encoded=plain["drop_reason"].to_pylist().count(""))
        if not fast.equals(plain):
            counts["different"] += sum(a != b for a, b in zip(fast.to_pylist(), plain.to_pylist(), strict=True))
    return counts


def under(source: str) -> Counter[str]:
    """The template's tags are single tokens, as they are to its own model."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = AutoTokenizer.from_pretrained(SMOL, bos_token="<bos>", eos_token="<eos>", chat_template=source)
    tokenizer.add_tokens(sorted(set(TAG.findall(source))))
    counts = compare(hp.ChatTemplate, tokenizer, load(tuple(args.chats)) or [load_chats(None)])
    return counts + compare(hp.PreferenceTemplate, tokenizer, load(tuple(args.pairs)))


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        results = {f"chats under {len(SOURCES)} templates": sum(pool.map(under, SOURCES), Counter())}
    results["documents"] = compare(hp.TextTemplate, "openai-community/gpt2", load(tuple(args.texts)))
    names = ["rows", "encoded", "different"]
    print_table(["", *names], [[label, *(counts[name] for name in names)] for label, counts in results.items()])
