"""Running programs on this rank's shards, under autograd."""
