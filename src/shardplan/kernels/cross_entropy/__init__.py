"""The gradient of cross-entropy by its logits."""
