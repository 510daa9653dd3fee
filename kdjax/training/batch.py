"""All that one step is given."""

from typing import Any, NamedTuple

from kdjax.models.layers import Outputs


class Settings(NamedTuple):
    """The numbers of one step. They are data, so no schedule or sweep needs a new compilation."""

    learning_rate: Any
    temperature: Any = 4.0
    hard_weight: Any = 0.5
    soft_weight: Any = 0.5
    feature_weight: Any = 0.0
    weight_decay: Any = 0.0
    momentum: Any = 0.9
    active: Any = True
    """False makes the step do nothing, so that every call can hold equally many."""

    @property
    def weights(self) -> tuple[Any, Any, Any]:
        return self.hard_weight, self.soft_weight, self.feature_weight


class Batch(NamedTuple):
    """Some examples, their labels, which of them are real, and the teacher's targets."""

    inputs: Any
    """Raw examples, as in the data set."""
    labels: Any
    """As the task encodes them. An index is negative for an example that has none."""
    mask: Any
    """False for padding."""
    teacher: Outputs | None = None
    mixed_with: tuple[Any, Any] | None = None
    """Under mixup or CutMix, the second image's label and its share."""
    settings: Any = None
    teacher_head: Any = None
    """For a language model, if the teacher's logits are `HiddenLogits`: the head that they lack."""
