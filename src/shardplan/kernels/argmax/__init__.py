"""argmax and argmin, from one template."""
