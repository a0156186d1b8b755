"""Wrap a Python function as an operation in tinygrad's lazy graph, so that `backward` and `TinyJit` support it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.engine.jit import graph_class
from tinygrad.engine.realize import runtime_cache
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo, UOp

from tinymesh.shell.runtime.device import Device, DeviceArray

type GradientFunction = Callable[[Tensor, list[Tensor]], Sequence[Tensor | None]]
"""Maps the first output's gradient and all the arguments, outputs first, to the inputs' gradients."""

type ArraySignature = tuple[tuple[int, ...], type[np.generic]]
"""The shape and dtype of an argument."""

NUMPY_DTYPES = frozendict({dtypes.float32: np.float32, dtypes.int32: np.int32})
CUSTOM_PROGRAMS: set[UOp] = set()


def apply_custom_op(
    device: Device,
    function: Callable[..., None],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    gradient_function: GradientFunction | None = None,
) -> list[Tensor]:
    """Add a call of `function` on `device` to the graph, and return `outputs` as they are after the call.

    `function` receives a `DeviceArray` over each tensor's buffer, outputs first. It is a cache key, so it must not be
    a new closure for each call.
    """
    output_count = len(outputs)
    tensors = [tensor.to(device.name).contiguous() for tensor in (*outputs, *inputs)]
    signatures = tuple((tuple(map(int, tensor.shape)), NUMPY_DTYPES[tensor.dtype]) for tensor in tensors)
    program = register_program(device, function, output_count, signatures)

    def differentiate_call(output_gradient: UOp, call: UOp) -> tuple[UOp | None, ...]:
        assert gradient_function is not None
        call_outputs = [Tensor(output.after(call)) for output in call.src[1:][:output_count]]
        call_inputs = [Tensor(source) for source in call.src[1:][output_count:]]
        input_gradients = gradient_function(Tensor(output_gradient), [*call_outputs, *call_inputs])
        gradients = [*[None] * output_count, *input_gradients]
        return tuple(None if gradient is None else gradient.uop for gradient in gradients)

    results = Tensor.custom_kernel(*tensors, fxn=lambda *_: program, grad_fxn=gradient_function and differentiate_call)
    return results[:output_count]


@functools.cache
def register_program(
    device: Device, function: Callable[..., None], output_count: int, signatures: tuple[ArraySignature, ...]
) -> UOp:
    """Return a stub program whose entry in tinygrad's runtime cache calls `function`."""
    name = f"{function.__name__}_{len(CUSTOM_PROGRAMS)}"
    indices = tuple(range(len(signatures)))
    program_info = ProgramInfo(
        name, local_size=(1, 1, 1), globals=indices, outs=indices[:output_count], ins=indices[output_count:]
    )
    stub = UOp(Ops.SINK, arg=KernelInfo(name)), UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=""), UOp(Ops.BINARY, arg=b"")
    program = UOp(Ops.PROGRAM, src=stub, arg=program_info)

    def call_function(*handles: Any, **_launch_options: object) -> None:
        arguments = zip(handles, signatures, strict=True)
        function(*(DeviceArray.from_handle(device, handle, *signature) for handle, signature in arguments))

    runtime_cache[program.key, device.name] = call_function
    CUSTOM_PROGRAMS.add(program)
    if device.backend.graph is not None:
        exclude_from_graphs(graph_class(device.backend))
    return program


@functools.cache
def exclude_from_graphs(runner_class: Any) -> None:
    """Keep `TinyJit` from batching `CUSTOM_PROGRAMS` into a device graph, which cannot call Python."""
    supports_call = runner_class.supports_uop
    runner_class.supports_uop = staticmethod(
        lambda devices, call: call.src[0] not in CUSTOM_PROGRAMS and supports_call(devices, call)
    )
