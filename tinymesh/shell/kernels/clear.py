"""Set device memory to zero without a transfer from the host."""

import numpy as np

from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.runtime.device import DeviceArray
from tinymesh.shell.runtime.launcher import Launcher


def emit_clear(builder: KernelBuilder) -> None:
    """Set the first `count` floats of `array` to zero."""
    array = builder.declare_array()
    (count,) = builder.declare_integers(1)
    with builder.emit_grid_stride_loop(count) as index:
        array.store(index, builder.to_value(0.0))


def clear_rows(table: DeviceArray[np.float32], row_count: int) -> None:
    """Set the first `row_count` rows of `table` to zero."""
    if table.device.is_host:
        table.host[:row_count] = 0
        return
    count = row_count * table.shape[1]
    Launcher(table.device, emit_clear, job_count=count)((table,), (count,))
