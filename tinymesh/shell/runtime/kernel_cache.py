"""Compile kernels, and cache them in memory and on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from attrs import frozen
from tinygrad import dtypes
from tinygrad.device import TinyELF
from tinygrad.helpers import Context, cache_dir
from tinygrad.runtime.ops_cpu import CPUProgram

from tinymesh.fold.common.errors import DeviceError, InputError
from tinymesh.shell.compiler.kernel_builder import FLOAT_BYTES, KernelBuilder
from tinymesh.shell.runtime.device import Device, get_simd_extensions

type KernelEmitter = Callable[..., None]
"""A function that emits a kernel's body, given a `KernelBuilder` and compile-time arguments."""

CACHE_DIRECTORY = Path(cache_dir) / "tinymesh"
SOURCE_PACKAGES = ("compiler", "kernels", "runtime")
MAX_SCRATCH_BYTES = 2**28
"""The limit on one worker's scratch memory."""


@frozen
class Kernel:
    """A loaded tinygrad `program`, and the scratch memory, in SIMD vectors, and threads of each worker."""

    program: Any
    scratch_size: int
    threads_per_worker: int


@functools.lru_cache(512)
def load_kernel(device: Device, emitter: KernelEmitter, *arguments: Hashable) -> Kernel:
    """Return the kernel that `emitter(builder, *arguments)` emits, compiling it if the disk cache has no valid copy."""
    renderer = device.renderer
    name = emitter.__name__
    key = repr((compute_fingerprint(), type(renderer), renderer.target, device.vector_width, name, arguments)).encode()
    path = CACHE_DIRECTORY / f"{name}-{hashlib.sha256(key).hexdigest()[:32]}"
    if (content := read_cache_entry(path, key)) is None:
        content = compile_kernel(device, emitter, arguments)
        write_cache_entry(path, key, content)
    header, _, binary = content.partition(b"\n")
    scratch_size, threads_per_worker, parameter_types = json.loads(header)
    signature = tuple(
        (None, index, dtypes.float if is_float else dtypes.int, (1,) * rank)
        for index, (is_float, rank) in enumerate(parameter_types)
    )
    executable = TinyELF(binary, name, renderer.target, signature)
    with Context(CACHELEVEL=0):
        program = CPUProgram(None, executable) if device.is_host else device.backend.runtime(executable)  # type: ignore[arg-type]
    return Kernel(program, scratch_size, threads_per_worker)


def read_cache_entry(path: Path, key: bytes) -> bytes | None:
    """Return the content of the cache file `path`, or None if it is unreadable or fails its checksum."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == compute_checksum(key, content) else None


def write_cache_entry(path: Path, key: bytes, content: bytes) -> None:
    """Write the cache file `path` if possible. A partial write is harmless, as it fails the checksum."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(compute_checksum(key, content) + b"\n" + content)


def compute_checksum(key: bytes, content: bytes) -> bytes:
    """Return the hexadecimal SHA-256 digest of a cache entry."""
    return hashlib.sha256(key + content).hexdigest().encode()


def compile_kernel(device: Device, emitter: KernelEmitter, arguments: Sequence[Hashable]) -> bytes:
    """Return a JSON line with the kernel's scratch size, thread count and parameter types, followed by its binary."""
    builder = KernelBuilder(emitter.__name__, device.renderer, device.vector_width)
    emitter(builder, *arguments)
    if (scratch_bytes := builder.scratch_size * device.vector_width * FLOAT_BYTES) > MAX_SCRATCH_BYTES:
        raise InputError(
            f"this model needs {scratch_bytes / 2**20:,.0f} MiB of scratch for each thread, and the limit is "
            f"{MAX_SCRATCH_BYTES // 2**20} MiB: lower window, hidden, candidates or widths"
        )
    parameter_types = [(parameter.dtype == dtypes.float, len(parameter.shape)) for parameter in builder.parameters]
    source = builder.render_source()
    try:
        binary = device.renderer.compiler.compile(source)
    except Exception as error:
        raise DeviceError(f"the compiler for {device.name} failed: {' '.join(str(error).split())[-300:]}") from error
    return json.dumps([builder.scratch_size, builder.threads_per_worker, parameter_types]).encode() + b"\n" + binary


@functools.cache
def compute_fingerprint() -> str:
    """Return a digest of the code generator's source files, tinygrad's version and the processor."""
    shell_directory = Path(__file__).parent.parent
    source_paths = [*sorted((shell_directory / package).rglob("*.py")) for package in SOURCE_PACKAGES]
    environment = importlib.metadata.version("tinygrad"), platform.node(), platform.machine(), get_simd_extensions()
    digest = hashlib.sha256(repr(environment).encode())
    for path in source_paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
