"""Pointwise ops, slices, joins and sums along the last dim, as one pass over the rows of their tensors."""
