"""Passes and trainers on the simulated device. These run in its process, and return what they have counted."""

import copy
import random
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import simulated_device
import stand_ins
import stepping
import torch
from datasets import Dataset
from models import PAIRED, gradients, tiny
from simulated_device import DEVICE, TYPE, counting, events
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import hf_packing as hp
from hf_packing.training.batches.transfers import to_host, upload_and_keep
from hf_packing.training.isolation.attention import kernels

#: Of each call of sdpa on the device.
shapes = []
_LONG_ENOUGH = {"gpt2": {"n_positions": 250}, "bert": {"max_position_embeddings": 250}}


def start():
    simulated_device.start()
    stand_ins.install()
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def counted(query, key, *more, **options):
        if not query.is_cpu:
            events["sdpa"] += 1
            shapes.append((*query.shape, key.shape[2]))
        return sdpa(query, key, *more, **options)

    torch.nn.functional.scaled_dot_product_attention = counted


def rows_with(prompt=0, count=32, longest=12, seed=0, is_pair=False):
    """They all begin with the same `prompt` tokens."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        ids = [
            *(5 + place % 90 for place in range(prompt)),
            99 - number % 50,
            *rng.choices(range(5, 100), k=rng.randint(2, longest)),
        ]
        labels = [token if index > prompt and index % 2 else -100 for index, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": ids[::2] if is_pair else labels})
    return rows


def model_of(name, layers=2, attention="sdpa", **settings):
    kinds = getattr(tiny(name).config, "layer_types", None)
    depth = {"num_hidden_layers": layers} | ({"layer_types": (kinds * layers)[:layers]} if kinds else {})
    return tiny(name, attention, **_LONG_ENOUGH.get(name, {}) | (depth if layers != 2 else {}) | settings)


def moved(batch):
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def gradients_alone(model, rows):
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        (model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss * count / sum(counts)).backward()
    return gradients(model).float()


@contextmanager
def _waits_in_layers(model, found):
    def note(sign, *_):
        found["waits in layers"] += sign * events["waits"]

    stacks = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    hooks = [layer.register_forward_pre_hook(partial(note, -1)) for stack in stacks for layer in stack]
    hooks += [layer.register_forward_hook(partial(note, 1)) for stack in stacks for layer in stack]
    yield
    for hook in hooks:
        hook.remove()


def one_pass(name, rows, half=True, flash=False, padded=False, faults=(), checkpoint=None, compare=True, **settings):
    """The second of two on one batch. `error` is that of its gradients, over what rounding does to examples alone."""
    stand_ins.faults.clear(), stand_ins.faults.update(faults), kernels._varlen_is_right.cache_clear()
    loss_only, weight = settings.pop("loss_only", False), settings.pop("weight", 1)
    model = model_of(name, **settings)
    expected = gradients_alone(model, rows) if compare else None
    model = model.bfloat16() if half else model
    rounding = (gradients_alone(copy.deepcopy(model), rows) - expected).norm() if compare else None
    model = hp.prepare(model.float() if half == "autocast" else model)
    if flash:
        model.config._attn_implementation = "flash_attention_2"
    if checkpoint == "selective":
        from trl.models.selective_activation_checkpointing import enable_selective_activation_checkpointing

        enable_selective_activation_checkpointing(model)
    if checkpoint:
        products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        kept = {"context_fn": products} if checkpoint == "keeping products" else {}
        model.activation_checkpointing_enable({"use_reentrant": checkpoint == "reentrant", **kept})
    rows = rows if weight == 1 else [row | {"loss_weights": [weight] * len(row["labels"])} for row in rows]
    packs = Dataset.from_list(rows).pack(2048, **{"max_target_length": 2048} if name in PAIRED else {})
    batch = hp.PaddingCollator(model.config)(rows) if padded else hp.PackedCollator(model)(list(packs))
    batch, found, tokens, errors = moved(batch) | ({"loss_only": True} if loss_only else {}), Counter(), [], []
    model.to(DEVICE).get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            found.clear(), tokens.clear(), shapes.clear()
            with counting() as counted:
                with _waits_in_layers(model, found), torch.autocast(TYPE, torch.bfloat16, half == "autocast"):
                    loss = model(**batch).loss
                loss.backward()
            mine = gradients(model).float().cpu() / weight
            errors += [float((mine - expected).norm() / (2 * rounding + 1e-4 * expected.norm()))] if compare else []
    said = [str(each.message) for each in warned if "not usable" in str(each.message)]
    return SimpleNamespace(
        events=counted + found, error=max(errors, default=None), tokens=sum(tokens), warnings=said, shapes=list(shapes)
    )


def waits_of_plain_torch():
    """What it raises and counts, so that a count of none means something."""
    on_device, on_host = torch.ones(3, device=DEVICE), torch.ones(3)
    with counting() as counted:
        on_device.sum().item(), on_device.cpu(), on_host.to(DEVICE), on_device[on_device > 0], on_device[[0, 1]]
        on_host.to(DEVICE, non_blocking=True)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + on_host
    return counted


def reads_of_an_upload():
    """Before and after it is edited, with what they give."""
    uploaded, found = upload_and_keep(torch.arange(3), torch.device(DEVICE)), []
    for _ in range(2):
        with counting() as counted:
            values = to_host([uploaded])[0].tolist()
        found.append((counted["waits"], values))
        uploaded[0] = 7
    return found


def shapes_of_passes(count):
    """For packs of other lengths each time, in float32, which has no variable-length kernel."""
    model, found = model_of("llama", layers=1), []
    collator = hp.PackedCollator(model)
    model.to(DEVICE)
    for seed in range(count):
        packs = Dataset.from_list(rows_with(seed % 2 * 80, count=20 + seed % 9, longest=60, seed=seed)).pack(4096)
        shapes.clear()
        with torch.no_grad():
            model(**moved(collator(list(packs))))
        found.append(list(shapes))
    return found


def verified(name, rows):
    model = model_of(name).bfloat16().to(DEVICE)
    return hp.verify(model, Dataset.from_list(rows).pack(2048)).examples


def _on_packs(folder):
    rows, model = Dataset.from_list(rows_with(prompt=10)), tiny("llama")
    return stepping.plain(folder, rows=rows.pack(64), collator=hp.PackedCollator(model), model=model)


def trained(folder, case):
    """How a prepared trainer on the device differs from one on the host, and the waits in each pass's forward."""
    stand_ins.faults.clear()
    make, device, waits = (stepping.CASES | {"packs": _on_packs})[case], torch.device(DEVICE), []
    expected, trainer = stepping.run(make(folder)), make(folder)
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.to(device)

    def note(*_):
        waits.extend([events["waits"]] if torch.is_grad_enabled() and trainer.state.global_step else [])

    trainer.model.register_forward_pre_hook(note), trainer.model.register_forward_hook(note)
    with (
        mock.patch.object(type(trainer.args), "device", device),
        mock.patch.object(type(trainer.accelerator), "device", device),
    ):
        found = stepping.run(hp.prepare(trainer, max_tokens=64))
    return stepping.differences(found, expected), np.subtract(waits[1::2], waits[::2]).tolist()
