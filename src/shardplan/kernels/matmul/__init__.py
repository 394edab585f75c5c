"""Float32 matrix products, for processors on which MKL uses only half the width of the vectors."""
