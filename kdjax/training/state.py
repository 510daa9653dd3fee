"""All that a resume needs of a model in training. It never holds the teacher."""

from typing import Any, NamedTuple

from kdjax.models.pure_module import Arrays, Variables


class TrainState(NamedTuple):
    """A model in training, as `Recipe.init` makes it and `Recipe.step` carries it on."""

    step: Any
    seed: Any
    """With the step, it gives dropout's key."""
    params: dict[str, Arrays]
    """Float32, under "model" and "adapters"."""
    buffers: dict[str, Arrays]
    optimizer: Any
    average: Variables | None
    loss_scale: Any
    """For float16, the scale and the steps since it last changed; otherwise None."""
    halted: Any
    """Set by a loss that is not finite, after which steps change nothing."""
    best: Variables | None = None
    """In a checkpoint, those of the best epoch so far, if that is to be kept."""

    @property
    def variables(self) -> Variables:
        """Those to evaluate and keep."""
        return self.average or Variables(self.params["model"], self.buffers["model"])
