"""The commands: each parses, calls and prints. They import JAX only once the config is good."""
