"""Names for the types that every layer meets. transformers is slow to import, so its types are only quoted."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

#: A value from a user's row. What it is gets checked where it is read.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
#: What users may pass for a tokenizer: also its processor, its Hub name or its folder.
TokenizerLike: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | str | os.PathLike[str]"
#: The ``tokenizers`` object behind a fast tokenizer.
Backend: TypeAlias = "tokenizers.Tokenizer"
#: A processor of transformers, which holds a tokenizer and an image processor.
Processor: TypeAlias = Any
