"""Data sets, losses, recipes and the training loop."""
