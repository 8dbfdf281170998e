from contextlib import nullcontext
from unittest.mock import patch

import torch

from snugllm._runner import graphs


def give_graphs(runner):
    """On a CPU: the real padding and choice of shapes, with work that runs again in place of a replay."""
    eagerly = nullcontext(lambda work, try_first: work)
    with patch.object(graphs, "capturing", return_value=eagerly), torch.inference_mode():
        runner.graphs = runner.graphs or graphs.Graphs(
            runner.forward, runner.picker, runner.pool.caches, runner._setup, again=False
        )
    return runner.graphs
