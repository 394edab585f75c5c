"""The dotted names of modules and their tensors."""


def modules_around(name: str) -> list[str]:
    """`["a.b", "a"]` for `a.b.c`: innermost first, and without the model itself."""
    return [name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1)]
