"""Tuned kernels, one folder each: the op with its rule, the CPU schemes, and the Triton kernels.

LLVM and Triton are imported by the first call that needs them.
"""

from shardplan.kernels.argmax import rule  # noqa: F401  (these register ops and rules)
from shardplan.kernels.number_count import op  # noqa: F401
