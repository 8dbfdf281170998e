"""Run with `python -m`, this is `snugllm serve`."""

import sys

from snugllm._cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
