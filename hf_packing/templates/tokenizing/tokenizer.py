"""Loading a tokenizer, and facts about it."""

import hashlib
import json
import os

from hf_packing.compat.transformers import tokenizes_as_its_backend, without_source_vocabulary
from hf_packing.core.errors import SetupError
from hf_packing.core.types import Backend, Processor, Tokenizer, TokenizerLike


def load_tokenizer(tokenizer: TokenizerLike) -> Tokenizer:
    """A tokenizer, the tokenizer of a processor, or the one at a Hub name or folder."""
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(os.fspath(tokenizer), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot load the tokenizer {os.fspath(tokenizer)!r}: {error}") from error
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer) if not hasattr(tokenizer, "get_vocab") else tokenizer
    if not hasattr(tokenizer, "special_tokens_map"):
        raise SetupError(f"expected a transformers tokenizer, a Hub name or a folder, got {type(tokenizer).__name__}")
    return tokenizer


def takes_images(processor: object) -> bool:
    return all(getattr(processor, name, None) is not None for name in ("image_processor", "tokenizer", "image_token"))


def load_processor(name: str) -> Processor | None:
    """The processor at a Hub name or folder, or None if the model takes no images."""
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise SetupError(f"cannot load the processor {name!r}: {error}") from error
    return processor if takes_images(processor) else None


def backend_of(tokenizer: Tokenizer) -> "Backend | None":
    """The ``tokenizers`` object behind it, set up as a plain call would leave it. None if calls do more than that."""
    if not tokenizes_as_its_backend(tokenizer):
        return None
    backend = tokenizer.backend_tokenizer
    if backend.truncation:
        backend.no_truncation()
    if backend.padding:
        backend.no_padding()
    if backend.encode_special_tokens != tokenizer.split_special_tokens:
        backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def tokenizer_hash(tokenizer: Tokenizer) -> str:
    """A hash of what each id means. Stored datasets carry it, so it must not depend on any file format."""
    lookup = tokenizer.backend_tokenizer.id_to_token if backend_of(tokenizer) else tokenizer.convert_ids_to_tokens
    tokens = list(map(lookup, range(len(tokenizer))))
    if None in tokens:  # the ids have gaps, so some lie beyond the count
        tokens += map(lookup, range(len(tokens), max(tokenizer.get_vocab().values()) + 1))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def for_pickling(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that hashes quickly and the same whatever its last call was.

    Beside its backend, a tokenizer keeps the vocabulary that it was built from, on which ``datasets``
    would spend half a second for every fingerprint.
    """
    return tokenizer if backend_of(tokenizer) is None else without_source_vocabulary(tokenizer)


def tokenizer_name(tokenizer: Tokenizer) -> str:
    """A Hub name, or only the last part of a path, because datasets get published."""
    name = str(getattr(tokenizer, "name_or_path", ""))
    return os.path.basename(os.path.normpath(name)) if os.path.isdir(name) else name


def document_marks(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids before a document, such as BOS, and those that end it: EOS, or an encoder's separator."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    full = tokenizer("a")["input_ids"]
    start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
    before, after = full[:start], full[start + len(bare) :]
    if not after and tokenizer.eos_token_id is None:
        raise SetupError("the tokenizer has no eos_token to end an example with: set tokenizer.eos_token")
    return before, after or [tokenizer.eos_token_id]
