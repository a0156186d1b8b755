"""Device selection, and arrays in device memory."""

import ctypes
import functools
import math
import platform
from typing import Any, Self, cast

import numpy as np
import tinygrad
from attrs import frozen
from numpy.typing import NDArray
from tinygrad.device import Buffer, BufferSpec, Compiled
from tinygrad.helpers import DEV, Context, Target
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer, CStyleLanguage

from tinymesh.fold.common.errors import DeviceError
from tinymesh.shell.compiler.tinygrad_context import TINYGRAD_LOCK
from tinymesh.shell.runtime.thread_pool import CORE_COUNT

CACHE_LINE_BYTES = 64
MAX_VECTOR_BYTES = 256
"""The size of the widest vector that a kernel loads from scratch memory."""

MAX_POOLED_BYTES = 2**20

GPU_WORK_GROUP_COUNT = 2048
DEVICE_TYPES = ("CPU", "CL", "CUDA", "NV", "AMD", "METAL")
GPU_COMPILERS = frozendict(CUDA="NVIDIA's NVRTC", NV="NVIDIA's NVRTC", AMD="ROCm's comgr")


@frozen
class Device:
    """A tinygrad device `name`, the floats in one of its SIMD vectors, and its limit on threads or work groups."""

    name: str
    vector_width: int
    worker_count: int

    @property
    def is_host(self) -> bool:
        """Whether kernels operate directly on NumPy's memory."""
        return self.name == "CPU"

    @property
    def backend(self) -> Compiled:
        """The tinygrad device object."""
        return tinygrad.Device[self.name]

    @property
    def renderer(self) -> Renderer:
        """The tinygrad renderer that generates and compiles this device's kernel source."""
        return get_host_renderer() if self.is_host else self.backend.renderer

    def synchronize(self) -> None:
        """Block until every launched kernel has finished. Host launches are synchronous already."""
        if not self.is_host:
            with TINYGRAD_LOCK:
                self.backend.synchronize()


@functools.cache
def get_host_renderer() -> Renderer:
    """Return a clang renderer, whichever renderer `DEV` selects, without opening tinygrad's slow CPU device."""
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)
    disabled_features = ",-avx512f" if architecture == "x86_64" and not has_avx512() else ""
    renderer: Any = ClangRenderer(Target("CPU", "CLANG", f"{architecture},native{disabled_features}"))
    # The source is already unrolled and vectorized where that is profitable. Unrolling the other loops would take
    # three quarters of the compile time, and the auto-vectorizers would only split the explicit vectors.
    renderer.compiler.args += ["-fno-unroll-loops", "-fno-vectorize", "-fno-slp-vectorize"]
    if has_avx512():
        # On Intel processors clang otherwise splits each 512-bit vector in two, and spills registers.
        renderer.compiler.args.append("-mprefer-vector-width=512")
    return cast(Renderer, renderer)


def select_device(name: str | None = None) -> Device:
    """Return the device `name`, else the one in tinygrad's `DEV` variable, else the CPU.

    tinygrad's default is not used, as it prefers an emulated OpenCL device to the CPU.
    """
    if not isinstance(name, str | None):
        raise DeviceError(f"device must be a string such as 'CPU', got {name!r}")
    return open_device((name or DEV.device or "CPU").upper())


@functools.cache
def open_device(name: str) -> Device:
    """Open the device `name`, once in each process."""
    device_type = name.partition(":")[0]
    if device_type not in DEVICE_TYPES:
        raise DeviceError(f"unknown device {name!r}; expected one of {', '.join(DEVICE_TYPES)}")
    if device_type == "CPU":
        return Device(device_type, 16 if has_avx512() else 8, CORE_COUNT)
    # tinygrad's disk cache is bound to the first thread that uses it, so it is disabled here.
    with TINYGRAD_LOCK, Context(CACHELEVEL=0):
        try:
            backend = tinygrad.Device[name]
            renderer = backend.renderer
        except Exception as error:
            reason = str(error).partition("\n")[0].strip()
            raise DeviceError(f"device {name} is not usable here: {reason}") from error
    if not isinstance(renderer, CStyleLanguage):
        compiler_name = GPU_COMPILERS.get(device_type, "one")
        raise DeviceError(f"device {name} needs a C compiler for the fused kernels: install {compiler_name}")
    return Device(backend.device, 1, GPU_WORK_GROUP_COUNT)


def get_simd_extensions() -> list[str]:
    """Return the SIMD extensions that NumPy uses on this processor."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return [*extensions.get("baseline", []), *extensions.get("found", [])]


def has_avx512() -> bool:
    """Return whether kernels use AVX-512. `NPY_DISABLE_CPU_FEATURES` disables it, as it does for NumPy."""
    return bool({"X86_V4", "AVX512F"} & set(get_simd_extensions()))


def allocate_aligned[Scalar: np.generic](shape: tuple[int, ...], dtype: type[Scalar]) -> NDArray[Scalar]:
    """Return an array of zeros whose address is a multiple of `MAX_VECTOR_BYTES`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    storage = np.zeros(byte_count + 2 * MAX_VECTOR_BYTES, np.uint8)
    offset = -storage.ctypes.data % MAX_VECTOR_BYTES
    return storage[offset:][:byte_count].view(dtype).reshape(shape)


def ensure_aligned[Scalar: np.generic](array: NDArray[Scalar]) -> NDArray[Scalar]:
    """Return `array` if it is contiguous, writable and aligned to a cache line, else a copy that is."""
    if array.ctypes.data % CACHE_LINE_BYTES == 0 and array.flags.c_contiguous and array.flags.writeable:
        return array
    aligned_copy = allocate_aligned(array.shape, array.dtype.type)
    aligned_copy[...] = array
    return aligned_copy


class DeviceArray[Scalar: np.generic]:
    """An array in device memory. On the CPU `host` is that memory; on other devices it is a copy."""

    def __init__(self, device: Device, host: NDArray[Scalar]) -> None:
        self.device = device
        self.shape: tuple[int, ...] = host.shape
        self._dtype = host.dtype.type
        self.host = ensure_aligned(host)
        if device.is_host:
            self.handle: object = ctypes.c_uint64(self.host.ctypes.data)
            return
        # Freeing GPU memory synchronizes the device, so small buffers return to tinygrad's pool instead.
        options = BufferSpec(nolru=host.nbytes > MAX_POOLED_BYTES)
        with TINYGRAD_LOCK:
            self._buffer = Buffer(device.name, max(host.nbytes, 1), tinygrad.dtypes.uint8, options=options)
            self.handle = self._buffer.get_buf(device.name)
        self.copy_to_device()

    @classmethod
    def create_zeros(cls, device: Device, shape: tuple[int, ...], dtype: type[Scalar]) -> Self:
        """Return a new array of zeros."""
        return cls(device, allocate_aligned(shape, dtype))

    @classmethod
    def from_handle(cls, device: Device, handle: Any, shape: tuple[int, ...], dtype: type[Scalar]) -> Self:
        """Return an array over a tinygrad buffer's `handle`, which must outlive it.

        On the CPU, a buffer that is not aligned is copied. tinygrad's allocations are aligned, but slices may not be.
        """
        if device.is_host:
            memory = (ctypes.c_char * handle.size).from_address(handle.va_addr)
            return cls(device, np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape))
        array = cls.__new__(cls)
        array.device = device
        array.shape = shape
        array.handle = handle
        array._dtype = dtype
        return array

    @functools.cached_property
    def host(self) -> NDArray[Scalar]:
        """The array in host memory. An array over a GPU handle allocates it only on first use."""
        return allocate_aligned(self.shape, self._dtype)

    def copy_to_device(self) -> None:
        """Upload `host` to the device."""
        if not self.device.is_host and self.host.size:
            with TINYGRAD_LOCK:
                self.device.backend.allocator._copyin(self.handle, self._view_host_bytes())
                self.device.synchronize()

    def copy_to_host(self) -> NDArray[Scalar]:
        """Download the array and return `host`, which a later kernel may overwrite."""
        if not self.device.is_host and self.host.size:
            with TINYGRAD_LOCK:
                self.device.backend.allocator._copyout(self._view_host_bytes(), self.handle)
        return self.host

    def _view_host_bytes(self) -> memoryview:
        return self.host.reshape(-1).view(np.uint8).data
