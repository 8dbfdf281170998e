"""LoRA's products against float64, worked out row by row."""

import pytest
import torch
from support.kernel_rig import BOUND, DEVICE, relative_error

from snugllm._ops.interface import LowRank
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.numerics import ACTIVATIONS


def by_rows(x, base, low_rank, adapters):
    total = base.double()
    for row, place in enumerate(adapters.tolist()):
        if place >= 0:
            factors = zip(low_rank.a[:, place], low_rank.b[place].split(low_rank.widths, 1), strict=True)
            total[row] += torch.cat([x[row].double() @ a.double().T @ b.double() for a, b in factors])
    return total


@pytest.mark.parametrize(
    ("rows", "inputs", "widths", "places", "rank", "kind"),
    [
        (1, 1100, (160, 48, 48), 4, 16, "plain"),
        (3, 96, (100, 100), 2, 48, "glu"),
        (3, 64, (48,), 1, 16, "gate"),
        (11, 40, (144,), 1, 16, "glu"),
        (18, 1096, (136, 40, 32), 3, 32, "plain"),
        (18, 64, (40, 40), 5, 16, "glu"),
        (9, 36, (20, 20), 2, 16, "glu"),
        (130, 64, (32,), 2, 16, "gate"),
    ],
)
def test_each_row_gets_its_own_adapter(either_ops, rows, inputs, widths, places, rank, kind):
    generator = torch.Generator(DEVICE).manual_seed(0)

    def draw(*shape, scale=1.0):
        return (torch.randn(shape, device=DEVICE, generator=generator) * scale).bfloat16()

    a, b = (
        draw(len(widths), places, rank, inputs, scale=inputs**-0.5),
        draw(places, rank, sum(widths), scale=0.2),
    )
    low_rank, x, base = LowRank(a, b, widths), draw(rows, inputs), draw(rows, sum(widths) + 16)[:, 16:]
    adapters = ((places - torch.arange(rows, device=DEVICE)) % (places + 1) - 1).int()
    activation, gated = None if kind == "plain" else "gelu_tanh", None
    expected = by_rows(x, base, low_rank, adapters)
    if activation:
        gated = draw(rows, 2, sum(widths))[:, 1] if kind == "gate" else None
        gate, up = expected.chunk(2, 1) if gated is None else (expected, gated)
        expected = ACTIVATIONS[activation](gate) * up

    for own in either_ops, ReferenceOps():
        shrunk = own.shrink(x, low_rank, adapters)
        others = adapters[:, None] != torch.arange(shrunk.shape[-1], device=DEVICE) // rank % places
        found = own.expand(base, shrunk.masked_fill(others, torch.nan), low_rank, adapters, activation, gated)
        assert relative_error(found, expected) < 2 * BOUND
