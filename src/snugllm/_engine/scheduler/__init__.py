"""Decides what each step runs, and turns its results into outputs. No tensors here."""
