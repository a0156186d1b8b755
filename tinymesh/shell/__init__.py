"""Everything imperative: devices, kernels, training, studies, and files."""
