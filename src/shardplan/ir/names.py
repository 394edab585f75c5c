"""The dotted names of modules and their tensors."""

from collections.abc import Iterable


def modules_around(name: str) -> list[str]:
    """`["a.b", "a"]` for `a.b.c`: innermost first, and without the model itself."""
    return [name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1)]


def blocks_around(name: str) -> list[str]:
    """The repeated blocks that a name is in, or is, outermost first: `["h.0", "h.0.mlp.2"]` for `h.0.mlp.2.bias`."""
    parts = name.split(".")
    return [".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isascii() and part.isdigit()]


def outermost_blocks(modules: Iterable[str]) -> dict[str, list[str]]:
    """The numbered blocks that these modules are in, and the modules beside those, each with the modules in it.

    A model that has a few groups of many blocks each is cut at those blocks. Modules around blocks are left out.
    """
    blocks: dict[str, list[str]] = {}
    for module in dict.fromkeys(modules):
        blocks.setdefault(next(iter(blocks_around(module)), module), []).append(module)
    found: dict[str, list[str]] = {}
    for name, inside in blocks.items():
        inner = {block: [module] for module in inside if (block := _inner_block(module))}
        found |= inner if len(inner) > 1 else {name: inside}
    outer = {each for name in found for each in modules_around(name)}
    return {name: inside for name, inside in found.items() if name not in outer}


def _inner_block(module: str) -> str | None:
    """The second block that a module is in, if it lies at least two levels below that."""
    blocks = blocks_around(module)
    return blocks[1] if len(blocks) > 1 and module.count(".") >= blocks[1].count(".") + 2 else None
