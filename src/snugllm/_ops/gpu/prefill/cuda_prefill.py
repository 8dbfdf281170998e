"""Shapes and launches the CUDA C++ flash kernels: hopper.cu for SM 9.0, and turing.cu for SM 7.5."""

from pathlib import Path

import torch
from torch import Tensor

from snugllm._config.model.spec import LayerSpec
from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.info import LOG2_E, GpuInfo, cdiv
from snugllm._ops.gpu.prefill.scratch import DevicePass

_PANEL_BYTES = 8192
_VALUE_PANELS = 4  # what the registers hold. A wider head is split, and each part scores all of K
_BARRIER_BYTES = 1024


def _panels_and_parts(spec: LayerSpec) -> tuple[int, int]:
    panels = cdiv(spec.head_dim, 64)
    return panels, cdiv(panels, _VALUE_PANELS)


def _hopper_ring(gpu: GpuInfo, panels: int, parts: int) -> dict[str, int]:
    """The ring takes all the shared memory that the queries leave."""
    slot_panels = 1 if panels // parts % 2 else 2
    slots = ((gpu.shared_memory - _BARRIER_BYTES) // _PANEL_BYTES - 2 * panels) // slot_panels
    shared_bytes = (2 * panels + slots * slot_panels) * _PANEL_BYTES + _BARRIER_BYTES
    return {"SLOT_PANELS": slot_panels, "SLOTS": slots, "SHARED_BYTES": shared_bytes}


class CudaPrefill:
    """The GPU's CUDA kernel, compiled for one geometry."""

    @staticmethod
    def supports(gpu: GpuInfo, spec: LayerSpec) -> bool:
        panels, parts = _panels_and_parts(spec)
        return gpu.capability in (75, 90) and parts <= 2 and panels % parts == 0

    def __init__(self, gpu: GpuInfo, spec: LayerSpec, operands: torch.dtype, results: torch.dtype) -> None:
        self._gpu, self._spec = gpu, spec
        panels, self._parts = _panels_and_parts(spec)
        if gpu.hopper:
            self.item_queries, threads, files = 128, 384, ["hopper.cuh", "softmax.cu", "hopper.cu"]
            constants = _hopper_ring(gpu, panels, self._parts)
        else:
            self.item_queries, threads, files = 64, 128, ["softmax.cu", "turing.cu"]
            constants = {"SHARED_BYTES": 2 * _PANEL_BYTES}
        constants |= {
            "BFLOAT": operands == torch.bfloat16,
            "BFLOAT_OUT": results == torch.bfloat16,
            "DIM": spec.head_dim,
            "Q_HEADS": spec.q_heads,
            "GROUP": spec.q_heads // spec.kv_heads,
            "WINDOW": spec.window or 0,
            "PARTS": self._parts,
            "QUERIES": self.item_queries,
        }
        source = nvrtc.source_of([Path(__file__).with_name(name) for name in files], constants)
        self._kernel = nvrtc.CudaKernel(gpu, source, "attend_items", threads, constants["SHARED_BYTES"])

    def __call__(self, queries: Tensor, scratch: Tensor, work: DevicePass, out: Tensor) -> None:
        jobs = len(work.items) * len(work.heads) * self._parts
        blocks = min(jobs, self._gpu.multiprocessors) if self._gpu.hopper else jobs
        self._kernel(
            blocks, queries, scratch, work.items, work.lookahead, out, work.heads.start, len(work.heads),
            len(work.tiles), jobs, self._spec.score_scale * LOG2_E,
        )  # fmt: skip
