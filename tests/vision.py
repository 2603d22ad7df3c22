"""Tiny models that take images, each with a real processor on a small tokenizer."""

import io
from functools import cache
from importlib.resources import files

import numpy as np
import torch
import transformers as tr
from models import LINEAR, LLAMA
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QWEN = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
IDEFICS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TEXT = {**LLAMA, "vocab_size": 300, "head_dim": 16, "initializer_range": 0.2, "pad_token_id": 0}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
FAMILIES = ["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava"]


def picture(width, height, seed=0, format="PNG", **options):
    file, pixels = io.BytesIO(), np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def byte_tokenizer(special, adds_bos=False, **named):
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(special)
    return tr.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", **named)


def stock(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()


class WithoutVideo:
    """Qwen's video processors need torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


class Qwen2Stills(WithoutVideo, tr.Qwen2VLProcessor):
    pass


class Qwen3Stills(WithoutVideo, tr.Qwen3VLProcessor):
    pass


@cache
def processor_for(family):
    if family in ("idefics3", "smolvlm"):
        images = tr.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        tokenizer = byte_tokenizer(IDEFICS, eos_token="<end_of_utterance>")
        return tr.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=stock("smolvlm"))
    if family.startswith("qwen"):
        images = tr.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        template = stock({"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_nothink"}.get(family, "qwen2_5_vl"))
        kind = Qwen3Stills if family.startswith("qwen3") else Qwen2Stills
        return kind(images, byte_tokenizer(QWEN, eos_token="<|im_end|>"), chat_template=template)
    if family == "gemma3":
        special = ["<start_of_turn>", "<end_of_turn>", *GEMMA.values()]
        tokenizer = byte_tokenizer(special, True, eos_token="<end_of_turn>", extra_special_tokens=GEMMA)
        images = tr.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return tr.Gemma3Processor(images, tokenizer, stock("gemma3"), image_seq_length=4)
    images = tr.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    tokenizer = byte_tokenizer(["</s>", "<image>"], True, eos_token="</s>")
    return tr.LlavaProcessor(images, tokenizer, 4, "default", stock("llava_next"), num_additional_image_tokens=1)


def model_for(family, attention="sdpa"):
    token = processor_for(family).tokenizer.convert_tokens_to_ids
    if family.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
        text = {**TEXT, "rope_parameters": rope}
        text |= {**LINEAR, "layer_types": ["linear_attention", "full_attention"]} if family == "qwen3_5" else {}
        tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        tower |= {"embed_dim": 32} if family == "qwen2_vl" else {"out_hidden_size": 32, "intermediate_size": 32}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]} if family == "qwen2_5_vl" else {}
        tower |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        settings = {"text_config": text, "vision_config": tower, **dict(zip(names, token(QWEN[2:]), strict=True))}
    elif family == "gemma3":
        text = {**TEXT, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        names = ("boi_token_index", "eoi_token_index", "image_token_index")
        settings = {"text_config": text, "vision_config": dict(TOWER), "mm_tokens_per_image": 4}
        settings |= dict(zip(names, token(list(GEMMA.values())), strict=True))
    else:
        settings = {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": dict(TOWER)}
        settings |= {"image_token_id": token("<image>")}
        settings |= {"vision_feature_layer": -1} if family == "llava" else {"scale_factor": 2, "pad_token_id": 0}
    config = tr.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = tr.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    if family == "gemma3":  # it starts at zero, and would hide the pixels
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def chat_with(*sizes, seed=0):
    """A question about so many images, as parts, with the images in a column."""
    question = [*({"type": "image"} for _ in sizes), {"type": "text", "text": "What" + "?" * (1 + seed % 3)}]
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": f"No {seed}."}]},
    ]
    return {"messages": messages, "images": [picture(*size, seed + n) for n, size in enumerate(sizes)]}


CHATS = [chat_with(*sizes, seed=n) for n, sizes in enumerate([[(20, 30)], [], [(40, 12), (16, 16)], [(9, 33)], []])]


def by_the_processor(processor, row):
    """The processor's own inputs for a row of `chat_with`."""
    images = iter(Image.open(io.BytesIO(content)) for content in row["images"])

    def filled(part):
        return {**part, "image": tr.image_utils.load_image(next(images))} if part["type"] == "image" else part

    messages = [{**message, "content": list(map(filled, message["content"]))} for message in row["messages"]]
    return dict(processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt"))
