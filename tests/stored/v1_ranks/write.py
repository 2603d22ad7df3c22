"""Wrote the files beside it, with the code of commit ff0f0e2 first on ``PYTHONPATH``, and ``tests/`` after it.

For each kind of data: the states of two ranks with two workers after two steps, and the examples of each later batch
of that epoch on each rank. The files are never rewritten.
"""

import json
import shutil
import tempfile
from pathlib import Path

from helpers import on_ranks

HERE = Path(__file__).absolute().parent
PROGRAM = """
    from runs import trained_examples, trainer_for
    from transformers import TrainerCallback

    class OneEpoch(TrainerCallback):
        def on_epoch_end(self, args, state, control, **more):
            control.should_training_stop = True

    results = {{}}
    for name in ("dataset", "stream", "mixture"):
        trainer = trainer_for(name, f"{folder}/{{name}}", save_steps=2, dataloader_num_workers=2)
        trainer.add_callback(OneEpoch())
        with trained_examples(trainer) as steps:
            trainer.train()
        results[name] = steps[4:]
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ranks = on_ranks(PROGRAM.format(folder=folder))
        for name in ranks[0]:
            (HERE / name).mkdir()
            for path in Path(folder, name, "checkpoint-2").glob("hf_packing_data_*"):
                shutil.copy(path, HERE / name)
            (HERE / name / "rest.json").write_text(json.dumps([results[name] for results in ranks]) + "\n")
