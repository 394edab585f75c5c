"""Train an unmodified PyTorch model on many devices with one call, and get the results of one device."""

import lazy_loader

# The names are in __init__.pyi. Each is imported when first used, so that the `shardplan` command starts without torch.
__getattr__, __dir__, _NAMES = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _NAMES if name not in ("Accelerator", "LightningStrategy", "trainer")]  # They need extras.
