"""How large the models and the steps are."""

from typing import NamedTuple

#: The steps of each timed run. The last of the warm-up is watched for its memory and its gradients.
WARM_UP_STEPS = 2


class Workload(NamedTuple):
    """A Llama with a key head for every four heads, and what it is trained on."""

    hidden_size: int
    layers: int
    head_size: int = 128
    vocabulary: int = 32_000
    #: Medians, in tokens.
    prompt: int = 400
    completion: int = 150
    #: A pair counts as two, and a batch holds as many as GRPO has completions for a prompt.
    sequences_in_batch: int = 8
    batches_in_step: int = 4
    timed_steps: int = 5


ON_CPU = Workload(64, 2, 16, 512, prompt=40, completion=15, sequences_in_batch=4, batches_in_step=2, timed_steps=1)
#: With the free gigabytes and the measured teraFLOPS that each needs, so that a padded step takes a second or two.
#: They are wide for their depth, since Python's time for a layer is the same at any width.
_ON_CARDS = [
    (Workload(4096, 8), 36, 400),
    (Workload(3072, 6), 20, 140),
    (Workload(2048, 6), 10, 50),
    (Workload(1536, 4), 0, 0),
]


def workload_for(gigabytes: float, teraflops: float) -> Workload:
    return next(workload for workload, memory, speed in _ON_CARDS if gigabytes >= memory and teraflops >= speed)
