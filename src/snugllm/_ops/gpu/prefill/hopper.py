"""Shapes and launches hopper.cu, the prefill kernel for SM 9.0."""

from pathlib import Path

import torch
import triton
from torch import Tensor

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.card import LOG2_E, Card
from snugllm._ops.gpu.prefill.scratch import DevicePass
from snugllm._spec.model import LayerSpec

_PANEL_BYTES = 8192
_VALUE_PANELS = 4  # what the registers hold. A wider head is split, and each part scores all of K
_BARRIER_BYTES = 1024


def _panels_and_parts(spec: LayerSpec) -> tuple[int, int]:
    panels = triton.cdiv(spec.head_dim, 64)
    return panels, triton.cdiv(panels, _VALUE_PANELS)


class HopperPrefill:
    """The CUDA kernel, compiled for one geometry."""

    item_queries = 128

    @staticmethod
    def supports(card: Card, spec: LayerSpec) -> bool:
        panels, parts = _panels_and_parts(spec)
        return card.hopper and parts <= 2 and panels % parts == 0

    def __init__(self, card: Card, spec: LayerSpec, operands: torch.dtype, results: torch.dtype) -> None:
        self._card, self._spec = card, spec
        panels, self._parts = _panels_and_parts(spec)
        slot_panels = 1 if panels // self._parts % 2 else 2
        slots = ((card.shared_memory - _BARRIER_BYTES) // _PANEL_BYTES - 2 * panels) // slot_panels
        shared_bytes = (2 * panels + slots * slot_panels) * _PANEL_BYTES + _BARRIER_BYTES
        constants = {
            "BFLOAT": operands == torch.bfloat16,
            "BFLOAT_OUT": results == torch.bfloat16,
            "DIM": spec.head_dim,
            "Q_HEADS": spec.q_heads,
            "GROUP": spec.q_heads // spec.kv_heads,
            "WINDOW": spec.window or 0,
            "PARTS": self._parts,
            "SLOT_PANELS": slot_panels,
            "SLOTS": slots,
            "SHARED_BYTES": shared_bytes,
        }
        source = nvrtc.source_of(
            [Path(__file__).with_name(name) for name in ("hopper.cuh", "hopper.cu")], constants
        )
        self._kernel = nvrtc.CudaKernel(card, source, "attend_items", 384, shared_bytes)

    def __call__(self, queries: Tensor, scratch: Tensor, work: DevicePass, out: Tensor) -> None:
        jobs = len(work.items) * len(work.heads) * self._parts
        self._kernel(
            min(jobs, self._card.multiprocessors), queries, scratch, work.items, work.lookahead, out,
            work.heads.start, len(work.heads), len(work.tiles), jobs, self._spec.score_scale * LOG2_E,
        )  # fmt: skip
