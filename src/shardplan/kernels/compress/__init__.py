"""The step of gradient compression on one tensor: momentum, accumulation, exact top-k and masking."""
