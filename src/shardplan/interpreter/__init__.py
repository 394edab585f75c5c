"""Binding instructions to one rank's kernels, and running them on its shards."""
