"""Architectures, one a file, and the pure functions that the step sees them as."""
