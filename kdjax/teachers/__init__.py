"""Where targets come from: a live model, the cache, a PyTorch module or a file."""
