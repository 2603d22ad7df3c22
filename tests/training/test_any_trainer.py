"""Our data is right in any trainer, in a program that has only imported this library."""

import copy

import pytest
import torch
import transformers
from crossing import ROWS, TOKENIZER, WEIGHTED, outcomes
from datasets import Dataset, IterableDataset, load_dataset
from helpers import on_ranks, run_python, without_patches
from models import ONE_SGD_STEP, examples, one_by_one, tiny, tiny_with_vision, trained_once
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer, pack_dataset

import hf_packing as hp
from training.test_loss_weights import by_hand
from training.test_masking import ROWS as MASKABLE
from training.test_masking import tokenizer as mask_tokenizer

pytestmark = pytest.mark.filterwarnings("error:hf_packing has switched")
EXPECTED = one_by_one(tiny("llama"), ROWS, shifted=True)[2]


def arguments(folder, kind=TrainingArguments, **changes):
    return kind(str(folder), **ONE_SGD_STEP | {"per_device_train_batch_size": 16} | changes)


def assert_step(trainer, expected=EXPECTED):
    assert (trained_once(trainer) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("ranks", "share"), [(1, 1), (2, 0.5), (3, 0.25)])
def test_trainers_collators_data_accumulation_and_ranks(tmp_path, ranks, share):
    program = f"\n    from crossing import outcomes; results = outcomes({str(tmp_path)!r}, ranks, {share})\n"
    for results in on_ranks(program, ranks) if ranks > 1 else [outcomes(tmp_path, 1)]:
        assert len(results) > 50
        refused = [cell for cell, result in results.items() if result == "refused"]
        assert [cell for cell in refused if "subclass" not in cell] == []
        assert {cell: error for cell, error in results.items() if cell not in refused and not error < 1e-4} == {}


@pytest.mark.parametrize("is_first", [True, False])
def test_the_order_of_imports_does_not_matter(tmp_path, is_first):
    program = f"""
        import sys
        if {is_first}:
            import hf_packing
            assert "transformers.trainer" not in sys.modules
        from transformers import Trainer, TrainingArguments
        from trl import SFTConfig, SFTTrainer
        import hf_packing
        from helpers import word_tokenizer
        from models import ONE_SGD_STEP, examples, one_by_one, tiny, trained_once

        expected, packs = one_by_one(tiny("llama"), examples(), True)[2], examples().pack(64)
        plain = TrainingArguments(sys.argv[1], **ONE_SGD_STEP)
        sft = SFTConfig(sys.argv[1], **ONE_SGD_STEP, max_length=9)
        for kind, arguments in ((Trainer, plain), (SFTTrainer, sft)):
            trainer = kind(tiny("llama"), arguments, train_dataset=packs, processing_class=word_tokenizer("ab"))
            assert (trained_once(trainer) - expected).norm() < 1e-4 * expected.norm()
    """
    run_python(program, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True},
        {"packing": True, "packing_strategy": "wrapped"},
        {"padding_free": True, "max_length": None},
        {},
    ],
    ids=str,
)
def test_sft_trainer_neither_cuts_nor_packs_packs(kind, tmp_path, options):
    config = arguments(tmp_path, SFTConfig, **{"max_length": 20} | options)
    assert_step(SFTTrainer(tiny("llama"), config, train_dataset=kind(ROWS).pack(64), processing_class=TOKENIZER))


def test_sft_trainer_does_not_pack_weights_away(tmp_path):
    config = arguments(tmp_path, SFTConfig, packing=True)
    with pytest.raises(hp.SetupError, match=r"dataset.pack"):
        SFTTrainer(tiny("llama"), config, train_dataset=WEIGHTED, processing_class=TOKENIZER)


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def through_parquet(packs, folder, **options):
    packs.to_parquet(folder / "packs.parquet")
    return load_dataset("parquet", data_files=str(folder / "packs.parquet"), split="train", **options)


FORMS = {
    "list": lambda packs, folder: list(packs),
    "subset": lambda packs, folder: torch.utils.data.Subset(packs, range(len(packs))),
    "concatenated": lambda packs, folder: torch.utils.data.ConcatDataset([packs]),
    "wrapped": lambda packs, folder: Wrapper(packs),
    "tensors": lambda packs, folder: packs.with_format("torch"),
    "transformed": lambda packs, folder: packs.with_transform(dict),
    "only positions": lambda packs, folder: packs.remove_columns("seq_lengths"),
    "mapped stream": lambda packs, folder: packs.to_iterable_dataset().map(dict),
    "parquet": through_parquet,
    "parquet without positions": lambda packs, folder: through_parquet(packs.remove_columns("position_ids"), folder),
    "mapped parquet stream": lambda packs, folder: through_parquet(packs, folder, streaming=True).map(dict),
}


@pytest.mark.parametrize("form", FORMS)
def test_packs_are_known_in_any_form(tmp_path, form):
    data = FORMS[form](ROWS.pack(40), tmp_path)
    assert_step(Trainer(tiny("llama"), arguments(tmp_path), train_dataset=data, processing_class=TOKENIZER))


@pytest.mark.parametrize("way", ["select", "format", "transform"])
def test_packs_without_any_boundaries_are_refused(tmp_path, way):
    packs, names = ROWS.pack(40), ["input_ids", "labels"]
    bare = {
        "select": packs.select_columns(names),
        "format": packs.with_format("torch", columns=names),
        "transform": packs.with_transform(lambda rows: {name: rows[name] for name in names}),
    }
    with pytest.raises(hp.IsolationError, match="lost their boundaries"):
        Trainer(tiny("llama"), arguments(tmp_path), train_dataset=bare[way]).train()


@pytest.mark.parametrize("way", ["class", "generator", "generator for SFT"])
def test_packs_that_only_their_rows_show_are_refused_with_the_cure(tmp_path, way):
    packs = list(ROWS.pack(40))

    class Hidden(torch.utils.data.Dataset):
        def __len__(self):
            return len(packs)

        def __getitem__(self, index):
            return packs[index]

    def trainer(model, collator):
        data = Hidden() if way == "class" else IterableDataset.from_generator(lambda: (yield from packs))
        kind, options = (SFTTrainer, SFTConfig) if "SFT" in way else (Trainer, TrainingArguments)
        return kind(model, arguments(tmp_path, options), collator, data, processing_class=TOKENIZER)

    with pytest.raises(hp.IsolationError, match=r"hp.PackedCollator\(model\)"):
        trainer(tiny("llama"), None).train()
    model = tiny("llama")
    assert_step(trainer(model, hp.PackedCollator(model)))


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_buckets_get_their_labels_from_a_collator_that_makes_them(tmp_path, kind):
    ids = ROWS.remove_columns("labels")
    expected = one_by_one(tiny("llama"), ids.add_column("labels", ids["input_ids"]), shifted=True)[2]
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False) if kind is Trainer else None
    options, buckets = TrainingArguments if kind is Trainer else SFTConfig, ids.bucket(batch_size=5, fill_batch=True)
    assert_step(
        kind(tiny("llama"), arguments(tmp_path, options), collator, buckets, processing_class=TOKENIZER), expected
    )


@pytest.mark.parametrize("data", [MASKABLE.pack(400), MASKABLE.bucket(batch_size=4)], ids=["packs", "buckets"])
def test_the_usual_script_for_a_masked_language_model(tmp_path, data):
    collator = transformers.DataCollatorForLanguageModeling(mask_tokenizer(), mlm_probability=0.4)
    trainer = Trainer(tiny("bert", max_position_embeddings=90), arguments(tmp_path), collator, data)
    batch = next(iter(trainer.get_train_dataloader()))
    assert (batch["labels"] != -100).float().mean() == pytest.approx(0.4, abs=0.04) and 4 in batch["input_ids"]
    assert trained_once(trainer).isfinite().all()


@pytest.mark.parametrize("collator", [None, transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)])
def test_encoded_rows_keep_their_labels(kind, tmp_path, collator):
    class Ready(hp.Template):
        def encode_row(self, row):
            return {"input_ids": row["ids"], "labels": row["trained"]}

    raw = ROWS.rename_columns({"input_ids": "ids", "labels": "trained"})
    assert_step(Trainer(tiny("llama"), arguments(tmp_path), collator, kind(raw).encode(Ready())))


def test_a_classifier_says_how_to_keep_the_classes(tmp_path):
    model, packs = tiny("bert", head="SequenceClassification"), ROWS.remove_columns("labels").pack(40)
    with pytest.raises(hp.DataError, match="keep_columns"):
        Trainer(model, arguments(tmp_path), train_dataset=packs).train()


def test_packs_that_come_later_and_models_that_do(tmp_path):
    loss = one_by_one(tiny("llama"), ROWS, shifted=True)[1]
    trainer = Trainer(tiny("llama"), arguments(tmp_path), processing_class=TOKENIZER)
    for data in (ROWS.pack(40), ROWS.bucket(batch_size=4), ROWS):
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    trainer.train_dataset = ROWS.pack(40)
    assert_step(trainer)
    fresh = Trainer(args=arguments(tmp_path), model_init=lambda: tiny("llama"), train_dataset=ROWS.pack(40))
    assert fresh.train().training_loss == pytest.approx(loss, rel=1e-5)


def test_other_peoples_data_is_left_alone(tmp_path):
    def own_weights(rows):
        return transformers.default_data_collator(rows)

    same_length = Dataset.from_dict({"input_ids": [[5, 6, 7]] * 4, "labels": [[5, 6, 7]] * 4})
    theirs, sft = pack_dataset(ROWS, 40), arguments(tmp_path, SFTConfig, packing=True, max_length=40)
    unremoved = arguments(tmp_path, remove_unused_columns=False)
    trainers = [
        Trainer(tiny("llama"), arguments(tmp_path), train_dataset=same_length),
        Trainer(tiny("llama"), arguments(tmp_path), train_dataset=same_length.to_iterable_dataset().map(dict)),
        Trainer(tiny("llama"), arguments(tmp_path), train_dataset=same_length.add_column("loss_weights", [0.5] * 4)),
        Trainer(tiny("llama"), unremoved, own_weights, same_length.add_column("loss_weights", [[2.0] * 3] * 4)),
        SFTTrainer(tiny("llama"), sft, train_dataset=ROWS, processing_class=TOKENIZER),
        SFTTrainer(tiny("llama"), sft, train_dataset=ROWS.to_iterable_dataset().map(dict), processing_class=TOKENIZER),
        SFTTrainer(tiny("llama"), sft, train_dataset=ROWS.to_iterable_dataset(), processing_class=TOKENIZER),
        SFTTrainer(tiny("llama"), arguments(tmp_path, SFTConfig), train_dataset=theirs, processing_class=TOKENIZER),
    ]
    for trainer in trainers:
        collator = trainer.data_collator
        trainer.train()
        assert trainer.data_collator is collator and "compute_loss" not in vars(trainer)
        assert not hasattr(trainer.model, "hf_packing_installation") and "fill" not in trainer.state.log_history[0]


def test_a_model_that_has_trained_on_packs_runs_other_data_as_before(tmp_path):
    model, batch = tiny("llama"), hp.PaddingCollator(TOKENIZER)(list(ROWS))
    Trainer(model, arguments(tmp_path), train_dataset=ROWS.pack(40)).train()
    assert model.cpu()(**batch).logits.equal(hp.unprepare(copy.deepcopy(model))(**batch).logits)
    later = Trainer(model, arguments(tmp_path), lambda rows: batch, ROWS)
    assert later.train() and "compute_loss" not in vars(later)


def test_unprepare_leaves_the_trainer_as_it_was_made(tmp_path):
    with without_patches():
        expected = set(vars(Trainer(tiny("llama"), arguments(tmp_path), train_dataset=ROWS.pack(40))))
    trainer = hp.unprepare(Trainer(tiny("llama"), arguments(tmp_path), train_dataset=ROWS.pack(40)))
    assert set(vars(trainer)) == expected and trainer.data_collator is transformers.default_data_collator
    assert_step(trainer)


def padded_by_hand(rows, names=("input_ids", "labels", "position_ids")):
    fills = {"input_ids": 0, "labels": -100, "position_ids": 0}
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad([torch.tensor(row[name]) for row in rows], True, fills[name]) for name in names}


HARMFUL = {
    "see each other": lambda rows: padded_by_hand(rows, ("input_ids", "labels")),
    "cut or changed": lambda rows: {name: value[:, :-3] for name, value in padded_by_hand(rows).items()},
    "do not train": lambda rows: padded_by_hand(rows) | {"labels": padded_by_hand(rows)["input_ids"]},
    "would let the examples": lambda rows: hp.PackedCollator(tiny("llama"))(
        [{"input_ids": r["input_ids"]} for r in rows]
    ),
}


@pytest.mark.parametrize("harm", HARMFUL)
@pytest.mark.parametrize("removed", [[], ["seq_lengths"]], ids=str)
def test_a_collator_of_ones_own_is_right_or_refused(tmp_path, harm, removed):
    packs = ROWS.pack(40).remove_columns(removed)
    assert_step(Trainer(tiny("llama"), arguments(tmp_path), padded_by_hand, packs))
    with pytest.raises(hp.IsolationError, match=f"{harm}.*PackedCollator"):
        Trainer(tiny("llama"), arguments(tmp_path), HARMFUL[harm], packs).train()


def test_a_loader_of_ones_own_is_right_or_refused(tmp_path):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 16, collate_fn=self.data_collator)

    assert_step(OwnLoader(tiny("llama"), arguments(tmp_path), train_dataset=ROWS.pack(40)))
    with pytest.raises(hp.IsolationError, match="own loader"):
        OwnLoader(tiny("llama"), arguments(tmp_path), HARMFUL["see each other"], ROWS.pack(40)).train()


@pytest.mark.parametrize("data", [ROWS, ROWS.pack(40)], ids=["rows", "packs"])
def test_a_wrapper_changes_nothing(tmp_path, data):
    model, seen = tiny("llama"), []
    collator = hp.PackedCollator(model, weighting="example", keep_columns=["extra"])

    def wrapper(rows):
        seen.extend(rows)
        return collator(rows)

    data = data.map(lambda row: {"extra": row["input_ids"]})
    sizes = arguments(tmp_path, per_device_train_batch_size=-(-len(data) // 2), gradient_accumulation_steps=2)
    assert_step(Trainer(model, sizes, wrapper, data), by_hand(tiny("llama"), ROWS, "example")[1])
    assert len(seen) == len(data)


@pytest.mark.parametrize("data", ["packs", "buckets"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "bert", "t5", "classifier"])
def test_a_step_is_the_mean_over_its_items_whatever_the_model_accepts(tmp_path, name, data):
    rows = examples(13, {"bert": "masked", "t5": "target"}.get(name, "tokens"))
    if name == "classifier":
        model = tiny("llama", head="SequenceClassification", pad_token_id=0)
        rows = rows.remove_columns("labels").add_column("label", [number % 2 for number in range(13)])
        for row in rows:
            (model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss / 13).backward()
    else:
        model = tiny_with_vision(name, "sdpa") if "vl" in name else tiny(name)
        counts = [sum(label != -100 for label in row["labels"]["vl" in name :]) for row in rows]
        for row, count in zip(rows, counts, strict=True):
            (model(**{key: torch.tensor([row[key]]) for key in row}).loss * count / sum(counts)).backward()
    expected = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in model.parameters()])
    limits = {"t5": {"max_target_length": 60}, "classifier": {"keep_columns": "label"}}.get(name, {})
    grouped = rows.pack(60, **limits) if data == "packs" else rows.bucket(batch_size=5, fill_batch=True)
    sizes = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=len(grouped))
    assert_step(Trainer(model, sizes, train_dataset=grouped), expected)


RANKS = """
    from models import ONE_SGD_STEP, examples, one_by_one, tiny, tiny_with_vision, trained_once
    from transformers import Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer
    from helpers import word_tokenizer

    class MaskedMean(Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")[:, 1:]
            logp = model(**inputs).logits[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
            return -(logp * (labels != -100)).sum() / (labels != -100).sum()

    class OwnBackward(MaskedMean):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = MaskedMean.compute_loss(self, model, dict(inputs)) + self.model.lm_head.weight.square().mean()
            loss.backward()
            return loss.detach()

    rows, results = examples(13), {{}}
    packs = rows.pack(36, multiple_of=5)
    sizes = {{"per_device_train_batch_size": 1, "gradient_accumulation_steps": -(-5 // ranks)}}
    for name, kind in dict(mean=MaskedMean, backward=OwnBackward, qwen=Trainer, sft=SFTTrainer).items():
        model = tiny("llama") if kind in (MaskedMean, OwnBackward) else tiny_with_vision("qwen3_vl", "sdpa")
        for weight in getattr(model.model, "visual", torch.nn.Module()).parameters():
            weight.requires_grad = False
        expected = one_by_one(model, rows, True)[2]
        arguments = (SFTConfig if name == "sft" else TrainingArguments)({folder!r}, **ONE_SGD_STEP, **sizes)
        trainer = kind(model, arguments, train_dataset=packs, processing_class=word_tokenizer("ab"))
        if name == "qwen":  # after this, accelerate would leave the model without DDP
            trainer.evaluate(packs)
        results[name] = float((trained_once(trainer) - expected).norm() / expected.norm())
    results["tokens"] = trainer.state.log_history[0]["num_tokens"] - sum(map(len, rows["input_ids"]))
"""


@pytest.mark.parametrize("ranks", [2, 3])
def test_five_packs_leave_a_rank_idle(tmp_path, ranks):
    for results in on_ranks(RANKS.format(folder=str(tmp_path)), ranks):
        assert results.pop("backward") < 10 and results.pop("tokens") == 0  # false for NaN too
        assert all(error < 1e-4 for error in results.values()), results


SHARDED_AND_IDLE = """
    from models import examples, tiny
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from hf_packing.training.steps.passes import zero_gradients

    model = tiny("llama")
    collate, policy = hp.PackedCollator(model), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy)
    batch = collate([{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2], "loss_weights": [1.003] * 4}])
    with zero_gradients(model):
        (model(**batch).loss * torch.nan).backward()
    largest = max(weight.grad.full_tensor().abs().max().item() for weight in model.parameters())
    plain = collate([{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}])
    results = [largest, (model(**batch).loss / model(**plain).loss).item()]
"""


def test_fsdp_neither_lets_an_idle_batch_through_nor_rounds_the_weights():
    for largest, ratio in on_ranks(SHARDED_AND_IDLE):
        assert largest == 0 and ratio == pytest.approx(1.003, abs=1e-5)


@pytest.mark.parametrize("padding", [None, 80])
@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_routers_loss_and_the_count_of_tokens_leave_the_padding_out(tmp_path, kind, padding):
    def trainer(model, collator, data):
        options = SFTConfig if kind is SFTTrainer else TrainingArguments
        counting = arguments(tmp_path, options, include_num_input_tokens_seen="non_padding")
        return kind(model, counting, collator, data, processing_class=TOKENIZER)

    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    plain = trainer(copy.deepcopy(model), hp.PaddingCollator(TOKENIZER), ROWS)
    packed = trainer(model, hp.PackedCollator(model, pad_to_length=padding), ROWS.pack(64))
    assert_step(packed, trained_once(plain))
    for name in ("num_input_tokens_seen", "num_tokens")[: 1 + (kind is SFTTrainer)]:
        assert packed.state.log_history[0][name] == sum(map(len, ROWS["input_ids"]))
