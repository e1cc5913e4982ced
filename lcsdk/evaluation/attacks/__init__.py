"""Fooling and adversarial images. No other package imports PyTorch, an optional extra."""
