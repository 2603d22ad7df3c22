"""``StepShape``: how a trainer's step is made up of ranks and batches."""

from typing import Any, NamedTuple

from transformers.trainer_pt_utils import LengthGroupedSampler


class StepShape(NamedTuple):
    """That with which a run began decides the rows of each step, also after a resume in another shape."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def rows(self) -> int:
        return self.ranks * self.batch_size * self.accumulation

    def __str__(self) -> str:
        return f"{self.rows} ({self.ranks} ranks x batch size {self.batch_size} x accumulation {self.accumulation})"

    def advice(self, ranks: int) -> str:
        """How so many ranks get as many rows."""
        if self.rows % ranks:
            counts = [count for count in range(1, self.rows + 1) if not self.rows % count]
            nearest = [max(n for n in counts if n < ranks), *[n for n in counts if n > ranks][:1]]
            return f"{ranks} ranks cannot share {self.rows} rows equally: use {' or '.join(map(str, nearest))} ranks"
        own = self.rows // ranks
        size = max(size for size in range(1, self.batch_size + 1) if not own % size)
        return f"Pass per_device_train_batch_size={size} and gradient_accumulation_steps={own // size}"

    def apply_to(self, sampler: Any) -> None:
        """The sampler that groups rows by length takes the size of its groups from one rank's step."""
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size = self.batch_size * self.accumulation
