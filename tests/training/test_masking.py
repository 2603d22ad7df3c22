import pytest
import torch
from datasets import Dataset
from models import examples, tiny
from tokenizers import Tokenizer, models
from transformers import AutoModelForMaskedLM, PreTrainedTokenizerFast

import hf_packing as hp

CLS, MASK = 1, 4
IDS = [[CLS, *range(10, 99)]] * 100
ROWS = Dataset.from_dict({"input_ids": IDS, "labels": IDS})


def tokenizer():
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *map(str, range(5, 100))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", cls_token="[CLS]", mask_token="[MASK]")


@pytest.mark.parametrize("rows", [ROWS, ROWS.remove_columns("labels")], ids=["copies", "no labels"])
def test_tokens_are_masked_as_berts_were(rows):
    collate, packs = hp.PackedCollator(tiny("bert"), tokenizer(), mlm_probability=0.3), list(rows.pack(900))
    torch.manual_seed(0)
    batch, ids = collate(packs), torch.tensor([pack["input_ids"] for pack in packs])
    predicted, seen = batch["labels"] != -100, batch["input_ids"]
    assert torch.equal(batch["labels"][predicted], ids[predicted]) and torch.equal(seen[~predicted], ids[~predicted])
    assert not predicted[ids == CLS].any() and predicted.float().mean() == pytest.approx(0.3, abs=0.02)
    assert (seen == MASK)[predicted].float().mean() == pytest.approx(0.8, abs=0.03)
    assert (seen == ids)[predicted].float().mean() == pytest.approx(0.1, abs=0.03)
    assert not torch.equal(collate(packs)["labels"], batch["labels"])
    torch.manual_seed(0)
    assert torch.equal(collate(packs)["labels"], batch["labels"])


def test_the_tokenizer_that_is_saved_with_the_model(tmp_path):
    tiny("bert").save_pretrained(tmp_path)
    model, packs = AutoModelForMaskedLM.from_pretrained(tmp_path), list(ROWS.pack(900))
    with pytest.raises(hp.SetupError, match="to copy"):
        hp.PackedCollator(model)(packs)
    tokenizer().save_pretrained(tmp_path)
    assert MASK in hp.PackedCollator(model)(packs)["input_ids"]


def test_copying_is_refused_without_a_mask_token():
    with pytest.raises(hp.SetupError, match=r"to copy.*processor=tokenizer"):
        hp.PackedCollator(tiny("bert"))(list(ROWS.pack(900)))
    with pytest.raises(hp.SetupError, match="mlm_probability"):
        hp.PackedCollator(tiny("bert"), mlm_probability=15)


def test_each_example_is_judged_by_itself():
    masked = {"input_ids": [7, MASK, 9], "labels": [-100, 8, -100]}
    without_the_last = {"input_ids": IDS[0], "labels": [*IDS[0][:-1], -100]}
    batch = hp.PackedCollator(tiny("bert"), tokenizer(), mlm_probability=1)([masked, without_the_last])
    assert batch["labels"][0].tolist() == [-100, 8, -100, -100, *IDS[0][1:-1], -100]
    assert (batch["input_ids"] == MASK).sum() > 50
    with pytest.raises(hp.SetupError, match="to copy"):
        hp.PackedCollator(tiny("bert"))([masked, without_the_last])


def test_rows_that_are_masked_already_stay_so():
    row = {"input_ids": [7, MASK, 9, MASK, 11], "labels": [-100, 8, -100, 10, -100], "seq_lengths": [3, 2]}
    batch = hp.PackedCollator(tiny("bert"), tokenizer())([row])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([row["input_ids"]], [row["labels"]])


def test_verify_takes_rows_that_would_be_masked():
    model, rows = tiny("bert"), examples().map(lambda row: {"labels": row["input_ids"]})
    for collator in (None, hp.PackedCollator(model, tokenizer())):
        assert hp.verify(model, rows.pack(40), collator=collator).difference < 1e-4
