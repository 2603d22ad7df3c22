"""Runs TRL's DPO without padding, and with each prompt computed once for both of its answers."""

from transformers import HfArgumentParser
from trl import DPOConfig, DPOTrainer

import hf_packing as hp

parser = HfArgumentParser(DPOConfig)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--pairs", required=True)
arguments, options = parser.parse_args_into_dataclasses()

pairs = hp.load_rows(options.pairs)
trainer = hp.prepare(DPOTrainer(options.model, args=arguments, train_dataset=pairs))
trainer.train()
trainer.save_model()
