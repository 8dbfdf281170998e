import struct

import pytest
import torch

from snugllm._config.cache_formats import FORMATS, MIN_SCALE, rotation_sign
from snugllm._ops.reference.basis import rotate
from snugllm._ops.reference.codec import decode, encode

INT8, INT4 = FORMATS["int8_per_token_head"], FORMATS["int4_per_token_head"]
RELATIVE_ERRORS = {
    "float32": 1e-9,
    "bfloat16": 2e-3,
    "float16": 3e-4,
    "fp8_e4m3": 0.03,
    "fp8_e5m2": 0.06,
    "fp8_per_token_head": 0.03,
    "int8_per_token_head": 0.008,
    "int4_per_token_head": 0.125,
    "int4_recent_int8": 0.125,
    "int3_recent_int8": 0.22,
}


def random_rows(width, count=64):
    return torch.randn(count, 2, width, generator=torch.Generator().manual_seed(width))


def round_trip(rows, fmt):
    return decode(*encode(rows, fmt), fmt, rows.dtype)


def step_and_low(scales):
    return scales[..., None].view(torch.bfloat16).double().unbind(-1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("width", [16, 80, 96, 512])
def test_round_trip_stays_within_the_formats_error(name, width):
    fmt = FORMATS[name]
    width += width % fmt.dim_grain
    rows = random_rows(width)
    codes, scales = encode(rows, fmt)
    assert codes.shape[-1] * codes.element_size() == fmt.code_bytes(width)
    assert (scales is not None) == fmt.scaled
    assert (decode(codes, scales, fmt, torch.float64) - rows).norm() / rows.norm() < RELATIVE_ERRORS[name]


@pytest.mark.parametrize("offset", [0.0, 300.0, -300.0])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_int8_codes_are_never_clipped(offset, size):
    rows = (random_rows(64) + offset) * size
    step, low = step_and_low(encode(rows, INT8)[1])
    least, most = rows.double().aminmax(dim=-1)
    assert (low <= least).all() and (least - low <= least.abs() / 128).all()
    assert (step * 255 >= (most - low) * (1 - 1e-6)).all() and (step * 255 <= (most - low) * 1.008).all()
    assert ((round_trip(rows.double(), INT8) - rows).abs() <= step[..., None] * 0.501).all()


def test_scale_bytes_hold_step_and_then_low():
    codes, scales = encode(torch.tensor([[-1.0, 0.0, 254.0, 509.0]]), INT8)
    assert codes.tolist() == [[0, 0, 128, 255]]  # halves round to even
    assert scales.numpy().tobytes() == struct.pack("<f", 2.0)[2:] + struct.pack("<f", -1.0)[2:]


def test_int4_rotates_and_puts_the_even_dim_in_the_low_nibble():
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = torch.tensor([rotation_sign(dim) for dim in range(48)])
    rotated = torch.arange(48.0) % 16
    codes, scales = encode(
        rotate((rotated @ torch.block_diag(*[hadamard] * 3) / 4 * signs)[None], INT4), INT4
    )
    assert codes[0].tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 3
    assert [part.item() for part in step_and_low(scales)] == pytest.approx([1.0, 0.0], abs=0.005)


def test_three_bit_codes_keep_each_last_piece_in_the_top_bits_of_the_others():
    codes = torch.tensor([[0xF1, 0, 0, 0, 0x82, 0, 0, 0, 0x0B, 0, 0, 0x80]], dtype=torch.uint8)
    step_of_one = torch.tensor([0x3F80], dtype=torch.int32)
    rows = decode(codes, step_of_one, FORMATS["int3_recent_int8"], torch.float32)
    assert rows.view(4, 8).tolist() == [[1, 7, *[0] * 6], [2, *[0] * 7], [3, *[0] * 7], [4, 3, *[0] * 5, 4]]


@pytest.mark.parametrize("width", [64, 256, 512])
def test_int4_beats_a_grid_from_minimum_to_maximum_and_does_not_shrink_rows(width):
    rows = random_rows(width, count=256)
    least, most = rows.aminmax(dim=-1, keepdim=True)
    step = (most - least) / 15
    plain_error = ((rows - least) / step).round() * step + least - rows
    error = round_trip(rows, INT4) - rows
    assert error.square().sum() < 0.96 * plain_error.square().sum()
    assert abs((error * rows).sum() / rows.square().sum()) < 1e-3


@pytest.mark.parametrize("value", [1e-30, 0.3, -7.0, 1e20])
@pytest.mark.parametrize("noise", [0.0, 1e-7, 1e-4])
def test_int4_keeps_a_row_that_is_all_but_constant(value, noise):
    rows = value * (1 + noise * random_rows(96))
    assert ((round_trip(rows, INT4) - rows).abs() <= abs(value) / 200).all()


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_of_zeros_stays_zero(name):
    assert not round_trip(torch.zeros(1, 32), FORMATS[name]).any()


def test_scales_have_a_floor():
    zeros = torch.zeros(1, 32)
    assert encode(zeros, FORMATS["fp8_per_token_head"])[1].view(torch.float32).item() == MIN_SCALE
    assert step_and_low(encode(zeros, INT8)[1])[0].item() == MIN_SCALE


@pytest.mark.parametrize(("name", "largest"), [("float16", 65504), ("fp8_e4m3", 448), ("fp8_e5m2", 57344)])
def test_float_codes_saturate(name, largest):
    assert round_trip(torch.tensor([[1e9, -1e9]]), FORMATS[name]).tolist() == [[largest, -largest]]


@pytest.mark.parametrize("name", FORMATS)
def test_nan_is_not_laundered(name):
    rows = random_rows(32, count=1)
    rows[0, 0, 3] = torch.nan
    assert round_trip(rows, FORMATS[name]).isnan().any(-1).tolist() == [[True, False]]
