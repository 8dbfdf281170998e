"""Lets `python -m snugllm` stand for the `snugllm` command."""

import sys

from snugllm._cli import main

if __name__ == "__main__":
    sys.exit(main())
