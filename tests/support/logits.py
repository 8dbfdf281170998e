"""Compares a model's logits with transformers', through chunked prefill and decode."""

import torch

from support.random_models import WINDOW, oracle_logits, random_tokens

# Chunks below and above the window, a turn in which nothing samples, and decode rows beside a chunk.
CHUNKS = [[7, WINDOW + 6, 16, 13, 1, 1, 1], [WINDOW + 9, 5, 1, 1, 1, 1]]
SEQUENCES = [random_tokens(sum(sizes), seed) for seed, sizes in enumerate(CHUNKS)]


def worst_error(driver, oracle, narrow=False):
    expected = [oracle_logits(oracle, tokens) for tokens in SEQUENCES]
    logits = driver.run(SEQUENCES, CHUNKS, narrow)
    assert len(logits) == (9 if narrow else sum(map(len, SEQUENCES)))
    return torch.stack([row - expected[slot][at] for (slot, at), row in logits.items()]).abs().max()
