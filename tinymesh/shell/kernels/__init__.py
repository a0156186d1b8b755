"""The fused kernels. Each `emit_*` function writes one kernel into a `KernelBuilder`."""
