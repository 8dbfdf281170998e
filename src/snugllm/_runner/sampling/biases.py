"""Packs a request's logit_bias, and the bans that serve its min_tokens, as `SampleRows.biases` describes."""

import numpy as np

from snugllm._ops.sampling import BLOCK
from snugllm._step import Ints, Sampling


def list_biases(sampling: Sampling, vocab_size: int) -> Ints:
    banned = [token for token in sampling.stop_token_ids if sampling.min_tokens and token < vocab_size]
    tokens = np.array([*sampling.logit_bias, *banned], np.int32)
    with np.errstate(over="ignore"):  # below the range of float32, a bias is a ban
        amounts = np.array([*sampling.logit_bias.values(), *[-np.inf] * len(banned)], np.float32)
    order, edges = tokens.argsort(), np.arange(0, vocab_size + BLOCK, BLOCK)
    starts = len(edges) + 2 * tokens[order].searchsorted(edges)
    tokens[len(sampling.logit_bias) :] ^= -1
    entries = np.column_stack([tokens, amounts.view(np.int32)])[order]
    return np.concatenate([starts, entries.ravel()], dtype=np.int32)
