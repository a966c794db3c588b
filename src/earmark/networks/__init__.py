"""PyTorch networks, and their way into and out of a model folder."""
