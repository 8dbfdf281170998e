"""Constrained generation: schemas become grammars, and grammars become masks over the next token."""
