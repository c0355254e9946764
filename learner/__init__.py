"""Advantages, packing, the loss and the optimizer step."""
