"""What makes XLA fast on a CPU."""
