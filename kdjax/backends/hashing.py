"""The numbers of dropout's hash, which the layers and any kernel that drops must share."""

SPREADER = 0x9E3779B1
"""The factor of the number that is mixed in."""
MIXERS = (0x85EBCA6B, 15), (0xC2B2AE35, 16)
"""Each round's factor and shift."""
