"""Float32 attention on CPU, which skips what a mask hides."""
