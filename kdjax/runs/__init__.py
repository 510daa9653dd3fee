"""Whole jobs: a run or a sweep, from its config to its folder."""
