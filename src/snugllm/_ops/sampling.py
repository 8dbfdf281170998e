"""What the sampling ops read. It stays at fixed addresses on the device, so a CUDA graph can replay them."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 64  # logits, whose maximum lets a later pass skip them all
NO_LOGPROBS = -1


class SlotSettings(NamedTuple):
    """How each slot's request is sampled. Every tensor has a row for each slot."""

    # float32
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    # int64
    top_k: Tensor  # 1 is greedy, and the size of the vocabulary keeps all
    seed: Tensor
    biases: Tensor  # the address of its list of biases, or 0
    banned_until: Tensor  # the position at which the bans in that list end
    logprobs: Tensor  # the alternatives that it reports, or NO_LOGPROBS
    # int16 [slots, vocabulary], read without a sign: 1 if in the prompt, plus 2 each time it was generated.
    # They are kept only under a penalty.
    tallies: Tensor


class MaskTable(NamedTuple):
    """The only tokens that some rows may take."""

    bits: Tensor  # uint8 [places, 8 * blocks]: token t is allowed if bit t % 8 of byte t // 8 is set
    rows: Tensor  # int32 [rows of logits, 2]: the row's place in `bits`, and its closer. -1 is none
    end_ids: Tensor  # int32, up to a -1. A row's closer takes the best of their logits, if that beats its own


class SampleRows(NamedTuple):
    """Each of `slots` has as many rows of logits: one after its last token, and one after each draft."""

    slots: Tensor  # int64
    token_ids: Tensor  # int32, by slot: that token and the drafts, which count as generated in later rows
    positions: Tensor  # theirs, laid out alike
    settings: SlotSettings
    masks: MaskTable
    # By slot, an int32 list: where each block's entries begin in it, where the last block's end, and the
    # entries. Each is a token and the bits of a float32 that its logit gains. A ban's token is inverted (~).
    biases: dict[int, Tensor]
