"""The `train` section of a config."""

import math
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, PlainSerializer

from kdjax.config.fields import (
    AnyCase,
    Count,
    Fraction,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
    Section,
)

MAX_EPOCHS = 100_000
AUTO = 0  # epochs, until the data's size is known
Precision = Annotated[Literal["float32", "bfloat16", "float16"], AnyCase]


def _count_or_auto(value: Any) -> Any:
    if value == AUTO:
        raise ValueError("should be at least 1, or auto")
    return AUTO if str(value).lower() == "auto" else value


Epochs = Annotated[
    Natural,
    Field(le=MAX_EPOCHS),
    BeforeValidator(_count_or_auto),
    PlainSerializer(lambda count: count or "auto"),
]


class AugmentConfig(Section):
    """Random changes to training examples. By default, teacher and student see the same result."""

    shift: Annotated[Natural, Field(le=4096)] = 0
    """Move by up to this many pixels, filling with black; 4 is the usual padded CIFAR crop."""
    crop: Positive = 1
    """Zoom into a random box that covers at least this share of the image."""
    flip: bool = False
    """Mirror half of the images left to right."""
    mixup: NonNegative = 0
    """Blend with another example, by a share drawn from Beta(mixup, mixup)."""
    cutmix: NonNegative = 0
    """Paste in a box of another example, likewise. With mixup, each example gets one of the two."""
    mask: Fraction = 0
    """The share of a text's words, or of a row's cells, to hide."""
    replace: Fraction = 0
    """The share to replace with a word or cell of another training example."""
    views: Count | None = None
    """Cycle through this many views of each example, so that the teacher runs once for each."""
    student_only: bool = False
    """The teacher sees each example unchanged, and so runs only once."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.student_only and self.mixes:
            raise ValueError("the teacher must see a mixed example; set student_only to false")
        if self.mask + self.replace >= 1 or (self.edits and self.mixes):
            raise ValueError(
                "mask and replace must add up to less than 1, and do not go with mixing"
            )
        return self

    @pydantic.field_validator("crop")
    @classmethod
    def _is_a_share(cls, crop: float) -> float:
        if crop > 1:
            raise ValueError("is a share of the area, at most 1; for a padded crop set `shift`")
        return crop

    @property
    def moves(self) -> bool:
        return self.shift > 0 or self.crop < 1 or self.flip

    @property
    def mixes(self) -> bool:
        return self.mixup > 0 or self.cutmix > 0

    @property
    def edits(self) -> bool:
        return self.mask > 0 or self.replace > 0

    @property
    def distinct_views(self) -> int | None:
        """How many different versions of an example training sees; None is one each epoch."""
        return self.views if self.moves or self.mixes or self.edits else 1

    @property
    def for_teacher(self) -> "AugmentConfig":
        return AugmentConfig() if self.student_only else self


class TrainConfig(Section):
    """How one model is trained."""

    epochs: Epochs = 10
    """Passes over the data. `auto` is 1,000 / √examples, or for a teacher / √labels, up to 40."""
    effort: Annotated[Positive, Field(le=100)] = 1
    """Multiplies the epochs that `auto` gives, which are then at least 2."""
    steps: Count | None = None
    """Train for this many updates, in place of `epochs`."""
    batch_size: Annotated[Count, Field(le=2**20)] = 128
    """The most examples in an update, over all devices and hosts."""
    accumulate: Count = 1
    """Compute each batch in this many parts, to save memory."""
    optimizer: Annotated[Literal["sgd", "adam", "adamw", "muon"], AnyCase] = "adamw"
    """Each updates as its PyTorch namesake does. Muon leaves biases and norms to AdamW."""
    learning_rate: NonNegative = 1e-3
    """The peak rate."""
    schedule: Annotated[Literal["constant", "step", "linear", "cosine"], AnyCase] = "constant"
    """How the rate falls."""
    warmup_epochs: NonNegative = 0
    """The rate rises linearly over this many epochs."""
    warmup_steps: Natural = 0
    """Or over this many steps."""
    milestones: Annotated[tuple[Positive, ...], OneOrMore] = ()
    """For the step schedule: the epochs after which the rate is multiplied by `decay`."""
    decay: Positive = 0.1
    """The step schedule's factor."""
    momentum: Fraction = 0.9
    """SGD's or Muon's momentum, or Adam's first beta."""
    beta2: Fraction = 0.999
    """Adam's second beta."""
    nesterov: bool = False
    """Use Nesterov momentum with SGD."""
    weight_decay: NonNegative | None = None
    """As in PyTorch, the default is 0.01 for adamw and otherwise 0."""
    weight_decay_on: Annotated[Literal["all", "matrices"], AnyCase] = "all"
    """`matrices` spares biases and norms, and decays only parameters with two or more axes."""
    clip_norm: Positive | None = None
    """Scale gradients down to this global norm."""
    average: Fraction = 0
    """Evaluate and keep a moving average of the weights, with this decay per step."""
    precision: Precision = "float32"
    """Of the model's arithmetic. Weights and losses stay float32; float16 scales the loss."""
    sharding: Annotated[Literal["auto", "replicated", "fsdp"], AnyCase] = "auto"
    """`fsdp` splits weights and optimizer state among devices; `auto` does if it must."""
    rematerialize: Annotated[Literal["auto", True, False], AnyCase] = "auto"
    """Compute a language model's layers twice to save memory; `auto` does if it must."""
    augment: AugmentConfig = AugmentConfig()
    evaluate_every: Count = 1
    """Epochs between evaluations on held-out data."""
    keep: Annotated[Literal["last", "best"], AnyCase] = "last"
    """Which epoch's model to keep. `best` goes by `metric`, and needs validation data."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(f"accumulate must divide batch_size, which is {self.batch_size}")
        if self.schedule == "step" and not self.milestones:
            raise ValueError("the step schedule needs milestones, such as [150, 180, 210]")
        if self.schedule in ("constant", "linear") and self.milestones:
            raise ValueError(
                f"a {self.schedule} rate has no milestones; set schedule to step, or them to []"
            )
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("give only one of warmup_epochs and warmup_steps; set the other to 0")
        if self.nesterov and self.optimizer != "sgd":
            raise ValueError("nesterov is for the sgd optimizer; remove it")
        return self

    def epochs_for(self, examples: int) -> int:
        """A small set needs more passes, and fewer steps, than a large one."""
        if self.steps:
            return math.ceil(self.steps / math.ceil(examples / self.batch_size))
        return self.epochs or max(round(self.effort * min(1000 / math.sqrt(examples), 40)), 2)
