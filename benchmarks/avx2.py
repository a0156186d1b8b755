"""Restrict every library to AVX2 on a processor with wider vectors. Each reads its variables on import."""

import os

from tinymesh.shell.runtime.device import get_simd_extensions


def get_avx2_variables() -> dict[str, str]:
    """Return the environment variables for a new process. tinymesh uses the same extensions as NumPy."""
    avx512_extensions = [name for name in get_simd_extensions() if name.startswith(("AVX512", "X86_V4"))]
    disabled_extensions = [*os.environ.get("NPY_DISABLE_CPU_FEATURES", "").split(), *avx512_extensions]
    return {
        "NPY_DISABLE_CPU_FEATURES": " ".join(disabled_extensions),
        "OPENBLAS_CORETYPE": "Haswell",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    }
