"""Sources of examples, their order, and what is done to them on the way to a model."""
