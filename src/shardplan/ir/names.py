"""The dotted names of modules and their tensors."""


def modules_around(name: str) -> list[str]:
    """`["a.b", "a"]` for `a.b.c`: innermost first, and without the model itself."""
    return [name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1)]


def blocks_around(name: str) -> list[str]:
    """The repeated blocks that a name is in, or is, outermost first: `["h.0", "h.0.mlp.2"]` for `h.0.mlp.2.bias`."""
    parts = name.split(".")
    return [".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isascii() and part.isdigit()]
