"""Encode, pack and bucket Hugging Face datasets. Importing this gives them ``.pack`` and ``.bucket``."""

from hf_packing.errors import DataError, DataLossWarning, IsolationError, PackingError, RowError, SetupError
from hf_packing.images import resize_batch
from hf_packing.methods import add_methods as _add_methods
from hf_packing.parallel import load_parallel
from hf_packing.planning.aspect import AspectRatio
from hf_packing.planning.plan import Plan, plan_packs
from hf_packing.reporting.collect import report
from hf_packing.reporting.report import Report
from hf_packing.templates.base import Template
from hf_packing.templates.chat.template import ChatTemplate
from hf_packing.templates.documents import CompletionTemplate, TextTemplate
from hf_packing.templates.seq2seq import Seq2SeqTemplate
from hf_packing.transforms.bucket import bucket
from hf_packing.transforms.encode import encode
from hf_packing.transforms.pack import pack
from hf_packing.transforms.unpack import unpack

_add_methods()
