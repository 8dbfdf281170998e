"""Runs one model as several ranks, each a process with a TorchRunner of its own.

The engine's process holds no rank. It sends every step to all of them, and reads the results from the first.
So whatever state a dead rank leaves the others in, the engine's process is free to end them and say why.
"""
