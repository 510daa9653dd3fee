"""The typed schema of a run, and how it is read."""
