"""The device that the worker has: what it is, how fast, and which attention implementations are installed for it."""

import gc
import platform
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from trainees import DEVICE, now
from transformers import utils

import hf_packing as hp
from gpu_check.sizes import ON_CPU, workload_for
from gpu_check.synthetic import described

#: Cards before Ampere only emulate bfloat16.
HALF = torch.bfloat16 if DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
#: transformers would download a kernel in place of one that is not installed.
_IS_INSTALLED = {
    "flash_attention_2": utils.is_flash_attn_2_available,
    "flash_attention_3": utils.is_flash_attn_3_available,
    "flash_attention_4": utils.is_flash_attn_4_available,
}
_RECURRENT_KERNELS = ("causal_conv1d", "fla")


def start() -> None:
    """The slow imports, so that they count against no row's time."""
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    for module in ("results", "speed"):
        import_module(f"{__package__}.{module}")


def clean_up() -> None:
    """Raises if a kernel's fault has left the card unusable to this process."""
    torch.compiler.reset()  # after a few kinds of mask, flex attention would no longer be compiled
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def describe() -> dict[str, Any]:
    if DEVICE == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        teraflops = _teraflops()
        workload, toolkit = workload_for(free, teraflops), torch.version.cuda or torch.version.hip
        device = f"{torch.cuda.get_device_name()}, {total:.0f} GB ({free:.0f} free), {teraflops:.0f} teraFLOPS measured"
        device += f"; driver {_driver()}, {'CUDA' if torch.version.cuda else 'ROCm'} {toolkit}"
    else:
        workload, device = ON_CPU, f"CPU ({platform.machine()}), threads: {torch.get_num_threads()}"
    libraries = {"torch": torch, "transformers": transformers, "TRL": trl, "hf_packing": hp}
    versions = [f"{name} {library.__version__}" for name, library in libraries.items()]
    return {
        "has_card": DEVICE == "cuda",
        "device": device,
        "versions": ", ".join([*versions, f"commit {_commit()}", f"Python {platform.python_version()}"]),
        "kernels": ", ".join(f"{name} {'installed' if find_spec(name) else 'absent'}" for name in _RECURRENT_KERNELS),
        "torch": str(torch.__version__),
        "precision": "bfloat16" if torch.bfloat16 == HALF else "float16, since this card has no bfloat16",
        "workload": workload,
        "data": described(workload),
        "absent": _absent(),
    }


def _absent() -> dict[str, str]:
    if DEVICE == "cpu":
        return dict.fromkeys([*_IS_INSTALLED, "flex_attention"], "it trains only on a GPU")
    return {name: "it is not installed" for name, is_installed in _IS_INSTALLED.items() if not is_installed()}


def _teraflops(size: int = 4096, repeats: int = 50) -> float:
    matrix = torch.randn(size, size, device=DEVICE, dtype=HALF)
    for _ in range(2):  # the first round wakes the card
        start = now()
        for _ in range(repeats):
            torch.mm(matrix, matrix)
        seconds = now() - start
    return 2 * size**3 * repeats / seconds / 1e12


def _driver() -> str:
    return _first_word("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _commit() -> str:
    return _first_word("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")


def _first_word(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
