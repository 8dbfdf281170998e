"""Random weights at a trained model's scale, for measuring speed and memory without a download."""

from dataclasses import replace

import torch
from torch import Tensor

from snugllm._config.model.schemes import Scheme
from snugllm._config.model.size import declared_scheme
from snugllm._config.model.spec import ModelSpec
from snugllm._ops.packed import CODE_BITS, Matrix, PackedMatrix, WeightCode
from snugllm._ops.reference.packed import dequantize, pack_codes
from snugllm._weights.gguf.dummy import random_matrix
from snugllm._weights.storage import Shape

_STD = 0.02
_STEP = 0.05
_POOL_WORDS = 2**17
_E4M3_ONE = 0x38


class DummyWeights:
    """Draws each tensor on the device, so it needs no host memory and no large temporaries."""

    def __init__(self, spec: ModelSpec, device: torch.device, seed: int) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(seed)
        self._pools: dict[WeightCode, tuple[Tensor, float]] = {}
        self._orders: dict[int, Tensor] = {}

    def fill(self, name: str, destination: Tensor) -> None:
        if destination.ndim > 1:
            destination.normal_(std=_STD, generator=self._generator)
        elif name.endswith(".bias"):
            destination.zero_()
        else:
            # Gemma 4 does not scale its scores: a small k_norm is what keeps its softmax from saturating.
            destination.fill_(0.1 if name.endswith("k_norm.weight") else 1.0)

    def is_plain(self, module: str, shape: Shape) -> bool:
        return declared_scheme(self._spec, module, shape) is None

    def activation_steps(self, module: str, shape: Shape) -> tuple[float, float]:
        scheme = declared_scheme(self._spec, module, shape)
        return (_STEP, _STEP) if scheme and scheme.rounds_activations else (0, 0)

    def matrix(self, module: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Matrix:
        """Each row is a run of a pool of random words, from a random start: one gather makes the matrix."""
        scheme = declared_scheme(self._spec, module, shape)
        assert scheme is not None
        if scheme.gguf_type:
            return random_matrix(scheme.gguf_type, shape, _STD, self._generator)
        rows, columns = shape[:-1], shape[-1]
        bits = CODE_BITS[scheme.code]
        pool, scale = self._pool(replace(scheme, bits=bits))
        starts = torch.randint(len(pool) // 2, rows, generator=self._generator, device=device)
        runs = pool.unfold(0, columns * bits // 32, 1)
        matrix = PackedMatrix(scheme.code, runs[starts].contiguous(), scheme.group(columns))
        matrix = replace(matrix, eight_bit_inputs=scheme.eight_bit_inputs)
        if width := scheme.bits - bits:
            high_bits = pool.unfold(0, columns * width // 32, 1)[starts + 1]
            matrix, scale = replace(matrix, high_bits=high_bits), scale / 2**width

        def by_group(value: float, dtype: torch.dtype) -> Tensor:
            return torch.full((*rows, -(-columns // matrix.group)), value, dtype=dtype, device=device)

        if not matrix.group or scheme.code == "e2m1":
            scales = by_group(_E4M3_ONE, torch.uint8) if matrix.group else None
            return replace(matrix, scales=scales, row_scales=torch.full(rows, scale, device=device))
        zeros = None if scheme.symmetric else by_group(2 ** (scheme.bits - 1), torch.uint8)
        order = self._order(columns).repeat(*shape[:-2], 1) if scheme.reordered else None
        return replace(matrix, scales=by_group(scale, dtype), zeros=zeros, column_order=order)

    def _pool(self, scheme: Scheme) -> tuple[Tensor, float]:
        """Words whose values have a mean of 0, and the scale that gives them the wanted spread."""
        if scheme.code not in self._pools:
            values = torch.empty(1, _POOL_WORDS * 32 // scheme.bits, device=self._generator.device)
            if scheme.code == "e4m3":
                values.normal_(std=100, generator=self._generator).clamp_(-448, 448)
                codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
            else:
                least = 0 if scheme.code == "e2m1" else 1  # an integer's lowest code has no opposite
                codes = values.random_(least, 2**scheme.bits, generator=self._generator).byte()
            pool = PackedMatrix(scheme.code, pack_codes(codes, scheme.bits))
            self._pools[scheme.code] = pool.words[0], _STD / dequantize(pool, torch.float32).std().item()
        return self._pools[scheme.code]

    def _order(self, columns: int) -> Tensor:
        """Matrices that read the same input share its activation order."""
        if columns not in self._orders:
            order = torch.randperm(columns, generator=self._generator, device=self._generator.device)
            self._orders[columns] = order.int()
        return self._orders[columns]
