"""Compiles grammars, and turns them into masks over the next token."""
