"""A random Llama with one token per byte. It needs no data, and `logit_bias` decides what it says."""

import json

from tokenizers import Tokenizer, decoders, models, processors

from support.random_models import save_random_model

SPECIAL_TOKENS = ("<pad>", "<eos>", "<bos>", "<end>")
PAD, EOS, BOS, END = range(len(SPECIAL_TOKENS))
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
TEMPLATE = (
    "{{ bos_token }}{% if shout %}!{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def ids_of(text):
    return [len(SPECIAL_TOKENS) + byte for byte in text.encode()]


def only(letter):
    """A logit_bias that leaves the model one thing to say."""
    return dict.fromkeys(ids_of(letter), 100.0)


def save_toy_tokenizer(folder, *, adds_bos=True, **config):
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_toy_model(folder, shape="llama", **generation_config):
    """Returns the model as transformers runs it."""
    oracle = save_random_model(folder, shape, vocab_size=VOCAB_SIZE)
    save_toy_tokenizer(folder)
    settings = {"eos_token_id": [EOS, END]} | generation_config
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return oracle
