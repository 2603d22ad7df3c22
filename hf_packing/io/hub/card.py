"""This library's part of a dataset card."""

import re

from hf_packing.core import columns as c
from hf_packing.core.errors import printable
from hf_packing.core.stamp import declared_by
from hf_packing.reporting.report import stored_report
from hf_packing.stored.manifest import MANIFEST_NAME, Entries, stamps_in
from hf_packing.stored.migrations import Stored

_START, _END = "<!-- hf_packing: start. The next push rewrites this part. -->", "<!-- hf_packing: end -->"
_OUR_PART = re.compile(
    rf"^{re.escape(_START)}\r?$(?:(?!{re.escape(_START)}).)*?^{re.escape(_END)}", re.DOTALL | re.MULTILINE
)
_SHOWN_OPTIONS = (
    "max_length",
    "max_target_length",
    "max_examples",
    "limits",
    "batch_size",
    "max_tokens",
    "strategy",
    "overflow",
    "seed",
)


def updated_card(card: str, repo_id: str, entries: Entries) -> str:
    """The card with our part replaced or added. The YAML header and all other text stay as they are."""
    part = "\n\n".join([_START, *_paragraphs(repo_id, entries), _END])
    updated, found = _OUR_PART.subn(lambda _: part, card, count=1)
    return updated if found else f"{card.rstrip()}\n\n{part}\n"


def training_snippet(repo_id: str, config_name: str, split: str, entry: Stored) -> str:
    tokenizer = next((stamp.tokenizer for stamp in stamps_in(entry) if stamp.tokenizer), "your/model")
    is_packed = entry["report"]["batches"] is None
    model = "AutoModelForSeq2SeqLM" if entry["report"]["target_tokens"] else "AutoModelForCausalLM"
    collator = "hp.PackedCollator(model)" if is_packed else "hp.PaddingCollator(name)"
    imported = model
    if any(c.IMAGE_TOKENS in declared_by(str(stamp)).columns for stamp in stamps_in(entry)):
        model, processor = "AutoModelForImageTextToText", "AutoProcessor.from_pretrained(name)"
        collator = f"hp.PackedCollator(model, {processor})" if is_packed else f"hp.PaddingCollator({processor})"
        imported = f"{model}, AutoProcessor"
    lines = [
        "import hf_packing as hp",
        f"from transformers import {imported}, Trainer, TrainingArguments",
        "",
        f"name = {_literal(tokenizer)}",
        f"data = hp.load_packed({_literal(repo_id)}, {_literal(config_name)}, split={_literal(split)})",
        *(["hp.check_tokenizer(data, name)"] if entry["encoded_with"] and entry["record"] else []),
        f"model = {model}.from_pretrained(name)",
        f"collator = {collator}",
        'Trainer(model, TrainingArguments("out", per_device_train_batch_size=1), collator, data).train()',
    ]
    return "\n".join(lines)


def _paragraphs(repo_id: str, entries: Entries) -> list[str]:
    paragraphs = ["## Packing", f"Made with `hf_packing`. `{MANIFEST_NAME}` holds the same facts for programs."]
    snippet = None
    for config_name, splits in entries.items():
        for split, entry in splits.items():
            options = (entry["record"] or {}).get("options", {})
            lines = [("split", f"{split} of {config_name}")]
            for stamp in stamps_in(entry):
                lines.append(("tokenizer", f"{stamp.tokenizer} (hash {stamp.tokenizer_hash})"))
                if stamp.template:
                    lines.append(("template", f"{stamp.template} (hash {stamp.template_hash})"))
            shown = [f"{name}={options[name]}" for name in _SHOWN_OPTIONS if options.get(name) is not None]
            if shown:
                lines.append(("options", ", ".join(shown)))
            text = "\n".join(
                f"{label:<10}{_as_text(value)}" for label, value in [*lines, *stored_report(entry["report"]).lines()]
            )
            paragraphs.append(f"<pre>\n{text}\n</pre>")
            if entry["report"]["tokens"] is not None and (snippet is None or split == "train"):
                snippet = training_snippet(repo_id, config_name, split, entry)
    if snippet:
        paragraphs += [
            "A row holds several examples. Train with the collator that keeps them apart:",
            f"```python\n{snippet}\n```",
        ]
    return paragraphs


def _as_text(value: str) -> str:
    """Names and reasons come from data, so nothing in them may act as HTML or Markdown."""
    return re.sub(r"[&<>\[\]`*|\\$]", lambda char: f"&#{ord(char[0])};", printable(value))


def _literal(value: str) -> str:
    return re.sub(r"[<`\[]", lambda char: f"\\x{ord(char[0]):02x}", repr(value))
