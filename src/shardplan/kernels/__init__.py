"""Tuned kernels. A folder holds an op with its rule, its CPU schemes, and any Triton kernels.

LLVM and Triton are imported by the first call that needs them.
"""

from shardplan.kernels import bags, cross_entropy  # noqa: F401  (these register ops, rules and faster forms)
from shardplan.kernels.argmax import rule  # noqa: F401
from shardplan.kernels.attention import op as _attention  # noqa: F401
from shardplan.kernels.number_count import op  # noqa: F401
from shardplan.kernels.rows import forms  # noqa: F401
