"""Writes the grammars that JSON schemas and forced tool calls amount to."""
