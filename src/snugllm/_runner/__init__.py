"""Runners own the device: weights, pool and sampling. They turn a Step into a StepResult."""
