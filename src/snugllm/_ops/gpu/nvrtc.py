"""Compiles CUDA C++ at run time with NVRTC, which PyTorch's CUDA builds bring along, and launches it."""

import ctypes
import functools
import hashlib
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.launch import current_precompilation
from snugllm._ops.gpu.tensor_map import NO_MAP, TensorMap

logger = logging.getLogger(__name__)

Argument = Tensor | TensorMap | tuple[Tensor | None, ...] | int | float | None


def usable(gpu: GpuInfo) -> bool:
    """Whether an empty kernel compiles and loads. NVRTC may be missing, mismatched or older than the GPU."""
    try:
        torch.cuda.synchronize()  # the driver's calls need a context
        _load(
            'extern "C" __global__ void probe() {}',
            "probe",
            gpu.capability,
            0,
            None,
            torch.cuda.current_device(),
        )
    except Exception as error:  # the bindings raise kinds of their own
        logger.warning(
            "NVRTC cannot build for this GPU (%s), so slower Triton kernels serve. Install the "
            "cuda-bindings and nvidia-cuda-nvrtc releases that match torch's CUDA.",
            " ".join(str(error).split())[:200],
        )
        return False
    return True


def source_of(files: Sequence[Path], constants: Mapping[str, int]) -> str:
    """One translation unit: ptx.cuh, the constants that shape the kernel, and then the files."""
    definitions = (f"constexpr int {name} = {int(value)};\n" for name, value in constants.items())
    header = Path(__file__).with_name("ptx.cuh").read_text()
    return "".join((header, *definitions, *(file.read_text() for file in files)))


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status.value:
        raise RuntimeError(f"A CUDA call failed with {status.name}.")
    return values[0] if values else None


def machine_code(source: str, capability: int) -> bytes:
    return _compile(source, f"sm_{capability}{'a' if capability == 90 else ''}", "CUBIN")


def portable_code(source: str, capability: int) -> bytes:
    """PTX, through which a newer GPU can run what was written for an older one."""
    return _compile(source, f"compute_{capability}", "PTX")


def _compile(source: str, target: str, form: str) -> bytes:
    """The result is kept in Triton's cache folder, beside the other kernels."""
    from cuda.bindings import nvrtc

    cache = get_cache_manager(
        hashlib.sha256(f"{target} {nvrtc.nvrtcVersion()} {source}".encode()).hexdigest()
    )
    if path := cache.get_file(form):
        return Path(path).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0].value:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a kernel for {target}:\n{log.decode()}")
        code = bytes(_checked(getattr(nvrtc, f"nvrtcGet{form}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{form}")(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(code, form)
    return code


@functools.lru_cache(maxsize=4096)
def _encoded(tensor_map: TensorMap) -> Any:
    from cuda.bindings import driver

    if tensor_map == NO_MAP:
        return ctypes.create_string_buffer(128)
    address, height, width, box_height, box_width, swizzled = tensor_map
    long, short = driver.cuuint64_t, driver.cuuint32_t
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{f'{2 * box_width}B' if swizzled else 'NONE'}"
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address,
        [long(width), long(height)], [long(2 * width)], [short(box_width), short(box_height)], [short(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )  # fmt: skip
    return ctypes.create_string_buffer(ctypes.string_at(_checked(encoded).getPtr(), 128))


def c_arguments(arguments: Sequence[Argument]) -> list[Any]:
    """Tensors become pointers, None a null pointer, tuples structs of pointers, and numbers 32-bit values."""

    def convert(argument: Argument) -> Any:
        if isinstance(argument, TensorMap):
            return _encoded(argument)
        if isinstance(argument, tuple):
            return (ctypes.c_void_p * len(argument))(*map(convert, argument))
        if isinstance(argument, float):
            return ctypes.c_float(argument)
        if isinstance(argument, int):
            return ctypes.c_int32(argument)
        return ctypes.c_void_p(None if argument is None else argument.data_ptr())

    return [convert(argument) for argument in arguments]


@functools.cache
def _load(
    source: str, name: str, capability: int, shared_bytes: int, carveout: int | None, device: int
) -> Any:
    """A function belongs to one device, which must be the current one."""
    from cuda.bindings import driver

    module = _checked(driver.cuModuleLoadData(machine_code(source, capability)))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    if carveout is not None:
        share = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(driver.cuFuncSetAttribute(function, share, carveout))
    return function


class CudaKernel:
    """One kernel, compiled when first needed. Like ours in Triton, it must call `await_inputs`.

    A multiprocessor divides its memory between L1 and shared only while it is empty. `carveout` asks for
    a percentage as shared memory: all, so that any other kernel can start up beside this one, or just enough.
    """

    def __init__(
        self,
        gpu: GpuInfo,
        source: str,
        name: str,
        threads: int,
        shared_bytes: int,
        carveout: int | None = None,
    ) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self.compile = functools.partial(machine_code, source, gpu.capability)
        self._function = functools.partial(_load, source, name, gpu.capability, shared_bytes, carveout)
        self._one_launch_at_a_time = threading.Lock()  # engines in other threads may share this kernel
        self._config = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        self._attributes: list[Any] = []
        self._configured = self._attributes
        if gpu.has_pdl:
            pdl = driver.CUlaunchAttribute()
            pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            pdl.value.programmaticStreamSerializationAllowed = 1
            self._attributes = [pdl]

    def __call__(self, blocks: int, *arguments: Argument, streamed: Tensor | None = None) -> None:
        """`streamed` is read only once. From Hopper on, it then leaves the L2 cache before all else does."""
        if (precompilation := current_precompilation.get()) is not None:
            precompilation.build(self.compile)
            return
        values = c_arguments(arguments)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream, device = torch.cuda.current_stream(), torch.cuda.current_device()
        attributes = self._attributes
        # Setting it takes the host longer than it saves the GPU, so only graphs get it.
        if attributes and streamed is not None and torch.cuda.is_current_stream_capturing():
            attributes = [*attributes, _streaming(streamed, device)]
        with self._one_launch_at_a_time:
            config = self._config
            if attributes is not self._configured:
                config.attrs, config.numAttrs, self._configured = attributes, len(attributes), attributes
            config.gridDimX, config.hStream = blocks, self._driver.CUstream(stream.cuda_stream)
            _checked(
                self._driver.cuLaunchKernelEx(config, self._function(device), ctypes.addressof(pointers), 0)
            )


def _streaming(tensor: Tensor, device: int) -> Any:
    """The launch attribute that does what a hint in `copy_async` would."""
    from cuda.bindings import driver

    limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    window = attribute.value.accessPolicyWindow
    window.base_ptr, window.hitRatio = tensor.data_ptr(), 1.0
    window.num_bytes = min(tensor.nbytes, _checked(driver.cuDeviceGetAttribute(limit, device)))
    window.hitProp = window.missProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
    return attribute
