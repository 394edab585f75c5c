"""Float32 matrix products, for processors on which MKL is slow."""
