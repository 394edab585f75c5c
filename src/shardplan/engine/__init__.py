"""A parallelized model at run time: its calls, its cache of steps, and agreement between ranks."""
