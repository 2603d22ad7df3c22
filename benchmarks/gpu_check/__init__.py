"""What `scripts/check_gpu` runs. Only the worker's modules import torch: `machine`, `results` and `speed`."""
