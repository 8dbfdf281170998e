"""Turns logits into tokens and logprobs, on the device and without waiting for it."""
