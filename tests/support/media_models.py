"""Small random Gemma 4 checkpoints with their towers, and transformers' answer to a prompt with media."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from support.random_models import random_config, randomize
from support.toy import VOCAB_SIZE as TEXT_VOCAB_SIZE
from support.toy import save_toy_tokenizer

RATE = 16_000
PATCH = 4
MARKERS = ("<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>")
BOI, IMAGE, EOI, BOA, AUDIO, EOA = range(TEXT_VOCAB_SIZE, TEXT_VOCAB_SIZE + len(MARKERS))
VOCAB_SIZE = 272
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}{% endfor %}{% endif %}"
    "<end>{% endfor %}"
)

_TOKENS = {
    "boi_token_id": BOI,
    "image_token_id": IMAGE,
    "eoi_token_id": EOI,
    "boa_token_id": BOA,
    "audio_token_id": AUDIO,
    "eoa_token_index": EOA,
}
# The heads are those of the engine's tests, so that a GPU has the same kernels to compile.
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": PATCH,
    "position_embedding_size": 3360,
}
_AUDIO = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [128, 4],
    "output_proj_dims": 48,
}
# name: (model type, further text fields, vision config, audio config)
SHAPES = {
    "e2b": (
        "gemma4",
        {"vocab_size_per_layer_input": VOCAB_SIZE},
        _VISION | {"use_clipped_linears": True},
        _AUDIO,
    ),
    "31b": (
        "gemma4",
        {"use_bidirectional_attention": "vision", "num_global_key_value_heads": 1},
        _VISION | {"standardize": True},
        None,
    ),
    "12b": ("gemma4_unified", {}, {"patch_size": PATCH, "mm_embed_dim": 48, "output_proj_dims": 48}, {}),
}


class MediaModel(NamedTuple):
    folder: Path
    oracle: object


def save_media_model(folder, shape):
    model_type, text, vision, audio = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=random_config(f"gemma4-{shape}", **_TEXT | text),
        vision_config=vision,
        audio_config=audio,
        **_TOKENS,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomize(model)
    for name, tensor in model.state_dict().items():
        if name.endswith("_min"):
            tensor.neg_()
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 70}}))
    save_toy_tokenizer(folder, chat_template=TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return MediaModel(folder, model)


def picture(seed=0, size=(90, 60)):
    blocks = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(blocks).resize(size)


def sound(seed=0, seconds=1.3):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def merged_patches(pixels, places):
    """The unified model's input, from the tower models': the patches of each 3 by 3 square joined."""
    columns, rows = (places.max(axis=0) + 1) // 3
    squares = pixels[: 9 * rows * columns].reshape(rows, 3, columns, 3, PATCH, PATCH, 3)
    grid = [(x, y) for y in range(rows) for x in range(columns)]
    return squares.transpose(0, 2, 1, 4, 3, 5, 6).reshape(len(grid), -1), np.array(grid)


@torch.no_grad()
def media_logprobs(oracle, token_ids, images=(), sounds=(), soft_tokens=70):
    """After each token. transformers raises unless the placeholders are as many as its features."""
    unified = oracle.config.model_type == "gemma4_unified"
    ids = torch.tensor([token_ids])
    inputs = {"mm_token_type_ids": (ids == IMAGE).long()}
    if images:
        batch = Gemma4ImageProcessorPil(patch_size=PATCH, max_soft_tokens=soft_tokens)(list(images))
        pairs = list(zip(batch["pixel_values"], batch["image_position_ids"], strict=True))
        if unified:
            pairs = [merged_patches(*pair) for pair in pairs]
        for name, arrays in zip(
            ("pixel_values", "image_position_ids"), zip(*pairs, strict=True), strict=True
        ):
            inputs[name] = torch.nn.utils.rnn.pad_sequence([torch.tensor(a) for a in arrays], True, -1)
    if sounds:
        name = "Gemma4UnifiedAudioFeatureExtractor" if unified else "Gemma4AudioFeatureExtractor"
        inputs |= getattr(transformers, name)()(list(sounds), return_tensors="pt")
    if unified:
        inputs["attention_mask"] = _masks(ids[0], oracle.config.text_config.sliding_window)
    return oracle(ids, use_cache=False, **inputs).logits[0].log_softmax(-1)


def _masks(ids, window):
    """Left to itself, the unified model lets an image see ahead in global layers too, unlike the others."""
    behind = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    image = (ids == BOI).cumsum(0) * (ids == IMAGE)
    same = (image[:, None] == image) & (image > 0)
    masks = {"full_attention": behind >= 0, "sliding_attention": ((behind >= 0) | same) & (behind < window)}
    return {name: mask[None, None] for name, mask in masks.items()}
