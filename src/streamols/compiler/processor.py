"""The processor's level: the set of instructions that kernels are compiled for.

A level is shared by many models of processor, so one compiled kernel serves them all.
"""

import numba
from numba.core.codegen import get_host_cpu_features

# The levels of the x86-64 psABI, best first, in LLVM's names for their features.
_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3}
FLOATS_PER_VECTOR = {"x86-64-v4": 8, "x86-64-v3": 4, "generic": 2}


def best_level(features: str) -> str:
    """The best level all of whose instructions are in an LLVM list of features, such as "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next((level for level, needed in X86_LEVELS.items() if needed <= present), "generic")


_named_features = vars(numba.config)["CPU_FEATURES"]  # empty, and not None, under NUMBA_CPU_NAME=generic

# A process that only compiles, for other machines, sets this before it imports a kernel.
level = best_level(get_host_cpu_features() if _named_features is None else _named_features)
