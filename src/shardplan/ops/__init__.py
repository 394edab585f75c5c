"""Op rules with their costs, by family, and what turns a rule and a signature into the code that a rank runs."""

from shardplan.ops import (  # noqa: F401  (importing a family registers its rules)
    attention,
    conv,
    factories,
    indexing,
    losses,
    matmul,
    norms,
    pins,
    pointwise,
    pooling,
    reductions,
    slicing,
    softmax,
    spatial,
    views,
)
