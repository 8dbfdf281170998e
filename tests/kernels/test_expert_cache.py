"""Experts in host memory give the very bits that they give on the GPU."""

from dataclasses import replace

import pytest
import torch
from support.kernel_rig import DEVICE

from snugllm._ops.expert_buffer import ExpertLayout
from snugllm._ops.gpu.routing import Routes
from snugllm._ops.host_memory import empty_in_host, tensors_of
from snugllm._ops.interface import Experts
from snugllm._ops.packed import PackedMatrix

COUNT, PER_TOKEN = 12, 2


def random_stack(rows, packed):
    if not packed:
        return torch.randn(COUNT, rows, 64, device=DEVICE).bfloat16()
    words = torch.randint(2**31 - 1, (COUNT, rows, 8), dtype=torch.int32, device=DEVICE)
    zeros = torch.randint(16, (COUNT, rows, 2), dtype=torch.uint8, device=DEVICE)
    return PackedMatrix("uint4", words, 32, torch.rand(COUNT, rows, 2, device=DEVICE).bfloat16(), zeros)


def on_gpu_and_in_host(gate_up, down):
    experts = Experts(torch.ones(COUNT, device=DEVICE).bfloat16(), gate_up, down, PER_TOKEN)
    layout = ExpertLayout(gate_up, down)
    host = layout.filled(
        empty_in_host([COUNT * layout.expert_bytes], torch.uint8, experts.scales.device), COUNT
    )
    return experts, replace(experts, gate_up=host.gate_up, down=host.down, in_host=host.data)


def run(ops, layer, original, chosen):
    """Checks that each pair is handed its own expert's weights. Returns how many the products could see."""
    chosen = torch.tensor(chosen, dtype=torch.int32, device=DEVICE)

    def check(routes, found, expected):
        for own, theirs in zip(tensors_of(found).values(), tensors_of(expected).values(), strict=True):
            assert torch.equal(own[routes.chosen], theirs[chosen])

    def products(routes, experts, between=lambda: None):
        check(routes, experts.gate_up, original.gate_up)
        between()
        check(routes, experts.down, original.down)
        return experts.down.shape[0]

    return ops.expert_cache.run(Routes(chosen, chosen.float()), layer, products)


def held(ops, index=0):
    return set((ops.expert_cache.layers[index].homes >= COUNT).nonzero().flatten().tolist())


def test_every_pair_finds_its_expert_through_any_traffic(ops):
    """The first two layers differ in scheme and size, and one has tensors of an odd number of bytes."""
    torch.manual_seed(0)
    odd = replace(random_stack(3, True), zeros=torch.ones(COUNT, 3, 1, dtype=torch.uint8, device=DEVICE))
    stacks = [(random_stack(160, False), random_stack(16, True))]
    stacks += [(random_stack(32, True), replace(odd, words=odd.words + shift)) for shift in range(3)]
    originals, layers = zip(*(on_gpu_and_in_host(*pair) for pair in stacks), strict=True)
    ops.cache_experts(layers, slots=5, prefetched=3)

    for rows in 1, 2, 3, 1, 30, 2, 600, 1:
        for index, (layer, original) in enumerate(zip(layers, originals, strict=True)):
            chosen = torch.rand(rows, COUNT).topk(PER_TOKEN).indices.tolist()
            assert run(ops, layer, original, chosen) == (5 if rows <= 2 else COUNT)
            assert len(held(ops, index)) == 5
        ops.end_pass()


def test_a_prompt_is_right_after_a_pass_that_failed_or_that_the_host_has_not_seen(ops):
    stacks = [(random_stack(16, True), random_stack(16, True)) for _ in range(2)]
    originals, layers = zip(*(on_gpu_and_in_host(*pair) for pair in stacks), strict=True)
    ops.cache_experts(layers, slots=4, prefetched=2)
    chosen = torch.tensor([[8, 9]] * 30, dtype=torch.int32, device=DEVICE)
    with pytest.raises(ZeroDivisionError):
        ops.expert_cache.run(Routes(chosen, chosen.float()), layers[0], lambda *_, between: 1 / 0)
    ops.end_pass()
    for picks in [[8, 9]], [[5, 6], [7, 10]], [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11]] * 5:
        for layer, original in zip(layers, originals, strict=True):
            run(ops, layer, original, picks)


def test_the_most_used_experts_stay(ops):
    original, layer = on_gpu_and_in_host(random_stack(16, True), random_stack(16, True))
    ops.cache_experts([layer], slots=4, prefetched=1)

    run(ops, layer, original, [[7, 9]] * 20 + [[2, 11]])
    assert held(ops) == {7, 9, 2, 11}  # a prompt's favourites
    for passing in [0, 1], [3, 4], [5, 6]:
        run(ops, layer, original, [passing])
        assert held(ops) == {7, 9, *passing}


@pytest.mark.parametrize("packed", [False, True])
def test_the_results_are_the_same_bits(ops, packed):
    torch.manual_seed(0)
    original, layer = on_gpu_and_in_host(random_stack(128, packed), random_stack(64, packed))
    ops.cache_experts([layer], slots=4, prefetched=1)
    for rows in 1, 3:
        x = torch.randn(rows, 64, device=DEVICE).bfloat16()
        scores = x[:, :COUNT].contiguous()
        assert torch.equal(ops.experts(x, scores, layer, "silu"), ops.experts(x, scores, original, "silu"))
