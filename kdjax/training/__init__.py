"""The one step and the one loop. What is exported here serves those who keep their own loop."""

from kdjax.models.layers import Outputs
from kdjax.training.batch import Batch, Settings
from kdjax.training.state import TrainState
from kdjax.training.step import Recipe

Targets = Outputs
"""The teacher's outputs in a `Batch`."""

__all__ = ["Batch", "Recipe", "Settings", "Targets", "TrainState"]
