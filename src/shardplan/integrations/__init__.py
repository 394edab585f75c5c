"""Trainers that run a parallelized model. Each believes that it is one process, but for who writes and logs."""
