"""Real ZeRO-3 and FSDP2 on the CPU ranks of `on_ranks`. Each way of running gives the arguments for a trainer."""

import os
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from unittest.mock import patch

import stepping
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import save_model
from torch import distributed
from torch.distributed.tensor import DTensor
from transformers.integrations import deepspeed as integration

#: By default, small weights stay whole, and one that is soon used again is not gathered again.
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
ZERO_3 |= {"reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 2_000}
SIZES = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}


@contextmanager
def ddp():
    with _own_state():
        yield {"ddp_find_unused_parameters": False}


@contextmanager
def fsdp():
    """accelerate shards only where it has found GPUs. Told that it has, it takes its usual path on the CPU."""

    def on_gpus(accelerator, **options):
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        begin(accelerator, **options)

    begin = Accelerator.__init__
    with _own_state(), patch.object(Accelerator, "__init__", on_gpus):
        yield {"fsdp": True, "fsdp_config": {"version": 2}}


@contextmanager
def zero():
    """Models are partitioned while they load, as they are for a user who makes the arguments first."""

    def loaded(make, *arguments, **options):
        integration.unset_hf_deepspeed_config()
        model = make(*arguments, **options)
        integration.set_hf_deepspeed_config(loading)
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            save_model(model, f"{folder}/model.safetensors")  # `save_pretrained` writes only on the first rank
            return type(model).from_pretrained(folder, attn_implementation=model.config._attn_implementation).train()

    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # gloo does its work, and needs no compiler
    config = {"zero_optimization": dict(ZERO_3), "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    loading = integration.HfDeepSpeedConfig(config | SIZES)
    makers = {name: partial(loaded, getattr(stepping, name)) for name in ("tiny", "reference")}
    with _own_state(), patch.multiple(stepping, **makers):
        yield {"deepspeed": config | dict.fromkeys([*SIZES, "train_batch_size"], "auto"), "ddp_backend": "gloo"}
    integration.unset_hf_deepspeed_config()


@contextmanager
def _own_state():
    """accelerate keeps its choice for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=True, backend="gloo")
    with patch.dict(os.environ):
        yield


def accelerator_for(arguments):
    if "deepspeed" in arguments:
        config = arguments["deepspeed"] | SIZES | {"train_batch_size": distributed.get_world_size()}
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    options = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    return Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(**options) if "fsdp" in arguments else None)


def not_sharded(model, way):
    """Empty if this rank holds about half of the weights, in the form that the way gives them."""

    def part(weight):
        if way == "fsdp" and isinstance(weight, DTensor):
            return weight.to_local()
        return weight.ds_tensor if way == "zero" and hasattr(weight, "ds_tensor") else weight

    weights = list(model.parameters())
    held = sum(part(each).numel() for each in weights) / sum(getattr(w, "ds_numel", w.numel()) for w in weights)
    return {} if way == "ddp" or 0.4 < held < 0.6 else {"share of the weights": held}


def whole_weights(model):
    def whole(weight):
        if not hasattr(weight, "ds_tensor"):
            return weight.full_tensor() if isinstance(weight, DTensor) else weight
        parts = [torch.empty_like(weight.ds_tensor) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, weight.ds_tensor.detach())
        return torch.cat(parts)[: weight.ds_numel]

    return torch.cat([whole(weight).detach().flatten() for weight in model.parameters() if weight.requires_grad])


@contextmanager
def recording():
    """The calls of all modules that hold weights. Under ZeRO-3, each is a collective."""

    def note(module, inputs):
        if next(module.parameters(recurse=False), None) is not None:
            calls.append((numbers.setdefault(module, len(numbers)), type(module).__name__, torch.is_grad_enabled()))

    calls, numbers = [], {}
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield calls


def out_of_step(calls):
    """Empty if both ranks have made these calls. Both must ask."""
    both = [None, None]
    distributed.all_gather_object(both, calls)
    first, second = both
    return {} if first == second and first else {"calls of the ranks": [len(first), len(second)]}
