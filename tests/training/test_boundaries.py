"""What a prepared model takes for the boundaries of examples in other people's batches."""

import pytest
import stepping
import torch
from models import examples, one_by_one, packed_step, tiny
from transformers import DataCollatorWithFlattening

import hf_packing as hp

ONLY_FOR_KERNELS = pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])


def flattening(option):
    return DataCollatorWithFlattening(return_position_ids=False, **{option: True})


@ONLY_FOR_KERNELS
@pytest.mark.parametrize("name", ["gpt2", "lfm2", "bloom"])
def test_those_of_a_kernel_are_enough(name, option):
    model, rows = tiny(name), examples()
    expected = one_by_one(model, rows, shifted=True)[1:]
    found = packed_step(hp.prepare(model), flattening(option)(list(rows)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@ONLY_FOR_KERNELS
@pytest.mark.filterwarnings("error:hf_packing has switched")
def test_a_divided_step_keeps_them(tmp_path, option):
    expected = stepping.run(stepping.CASES["flattened"](str(tmp_path)))
    found = stepping.run(hp.prepare(stepping.plain(str(tmp_path), collator=flattening(option)), max_tokens=64))
    assert not stepping.differences(found, expected) and found.passes != expected.passes


@ONLY_FOR_KERNELS
def test_a_classifier_refuses_them(option):
    batch = flattening(option)(list(examples()))
    with pytest.raises(hp.IsolationError, match="one output for a whole pack"):
        hp.prepare(tiny("llama", head="SequenceClassification"))(**batch | {"labels": None})


@pytest.mark.parametrize("positions", [[0, 1, 2, 3, 3, 4, 5, 6], [0, 1, 2, 3, 4, 2, 3, 4]])
@pytest.mark.parametrize("name", ["mistral", "qwen3_5_text"])
def test_beside_a_mask_positions_may_repeat_within_an_example(name, positions):
    model, ids = tiny(name), torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7, 8, 9, 10, 13, 14]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.tensor([positions] * 2)}
    expected = model(**batch, use_cache=False).logits
    torch.testing.assert_close(hp.prepare(model)(**batch, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("first", [0, 2])
def test_beside_a_mask_a_restart_still_begins_an_example(first):
    model, ids = hp.prepare(tiny("llama")), torch.tensor([[0, 5, 6, 7, 8, 9, 10]])
    positions, mask = torch.tensor([[-first, 0, 1, 2, 0, 0, 1]]) + first, (ids > 0).long()
    alone = torch.cat([model(input_ids=part).logits for part in ids[:, 1:].split([3, 1, 2], dim=1)], dim=1)
    found = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits[:, 1:]
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)
