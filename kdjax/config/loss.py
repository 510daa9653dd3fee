"""The `loss` section."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Discriminator, Tag

from kdjax.config.fields import AnyCase, Fraction, NonNegative, Positive, Section, Text

WEIGHTS = ("hard_weight", "soft_weight", "feature_weight")
OF_THE_LABELS = ("class_weights", "label_smoothing")
"""The keys that shape the hard term, and so apply with no teacher too."""
PRESETS = {
    "large_gap": (0.5, 0.3, 0.2),
    "similar": (0.3, 0.5, 0.2),
    "little_data": (0.7, 0.2, 0.1),
}


class Schedule(Section):
    """A weight or temperature that moves as training goes on."""

    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase]
    """The shape of the move."""
    start: NonNegative
    """The value at the first step."""
    end: NonNegative | None = None
    """The value it moves to and then keeps."""
    epochs: Positive | None = None
    """How long the move takes; by default the whole run."""
    per: Annotated[Literal["step", "epoch"], AnyCase] = "step"
    """Whether it changes at each step, or by whole epochs counted from 0."""
    floor: NonNegative = 0
    """The value never goes below this."""

    @pydantic.model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if (self.end is None) != (self.schedule == "constant"):
            raise ValueError("a linear or cosine schedule needs `end`, and a constant one has none")
        return self


def _form(value: Any) -> str:
    if isinstance(value, dict | Schedule):
        return "<schedule>"
    return "<rest>" if value == "rest" else "<number>"


def _container(value: Any) -> str:
    if isinstance(value, dict):
        return "<names>"
    return "<list>" if isinstance(value, list | tuple) else "<word>"


Weight = Annotated[
    Annotated[NonNegative, Tag("<number>")]
    | Annotated[Schedule, Tag("<schedule>")]
    | Annotated[Literal["rest"], Tag("<rest>")],
    Discriminator(_form),
    AnyCase,
]
Temperature = Annotated[
    Annotated[Positive, Tag("<number>")] | Annotated[Schedule, Tag("<schedule>")],
    Discriminator(
        _form, custom_error_type="number", custom_error_message="should be a number or a schedule"
    ),
]
ClassWeights = Annotated[
    Annotated[Literal["balanced"], Tag("<word>")]
    | Annotated[tuple[NonNegative, ...], Tag("<list>")]
    | Annotated[dict[Text, NonNegative], Tag("<names>")],
    Discriminator(_container),
    AnyCase,
]


class FeaturePair(Section):
    """A student layer that learns from a teacher layer."""

    student: str = ""
    """A feature of the student. With no names, each layer i of n learns from i·m/n of m."""
    teacher: str = ""
    """The name of a feature of the teacher."""
    loss: Annotated[str, AnyCase] = "mse"
    """A [built-in feature loss](losses.md) such as mse or hidden, or package.module:function."""
    weight: NonNegative = 1
    """Of this pair within the feature term."""
    options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """Keyword arguments of its loss, such as `normalize` for mse."""

    @pydantic.model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if bool(self.student) != bool(self.teacher):
            raise ValueError("name both the student's feature and the teacher's, or neither")
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class LossConfig(Section):
    """total = hard_weight·hard + soft_weight·soft + feature_weight·feature."""

    preset: Annotated[Literal["large_gap", "similar", "little_data"], AnyCase] | None = None
    """Sets those of the three weights that are not given."""
    temperature: Temperature = 4
    """Softens both models' outputs in the soft term. A number or a schedule."""
    hard_weight: Weight = 0.5
    """The weight of the labels: a number, a schedule, or `rest` for 1 minus the other weights."""
    soft_weight: Weight = "rest"
    """The weight of the teacher's logits, likewise."""
    feature_weight: Weight = 0
    """The weight of the teacher's features, likewise."""
    soft: Annotated[str, AnyCase] = "kl"
    """kl, dkd, dist, reverse_kl, jsd or package.module:function."""
    soft_options: dict[str, pydantic.JsonValue] = pydantic.Field(default_factory=dict)
    """Keyword arguments of the soft loss, such as `non_target_weight` for dkd."""
    standardize: bool = False
    """Standardise both models' logits before the soft loss."""
    class_weights: ClassWeights | None = None
    """In every model's hard term: `balanced`, a weight for each class, or some by class name."""
    label_smoothing: Fraction = 0
    """In every model's hard term: the share of each label that is spread over all classes."""
    features: tuple[FeaturePair, ...] = ()
    """The layer pairs of the feature term."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if isinstance(given, dict) and (weights := PRESETS.get(str(given.get("preset")).lower())):
            return dict(zip(WEIGHTS, weights, strict=True)) | given
        return given

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_the_pairs_weights(cls, given: Any) -> Any:
        """Pairs that each have a weight need no other, and `rest` then leaves them out."""
        pairs = given.get("features") if isinstance(given, dict) else None
        weighted = isinstance(pairs, list) and all(
            isinstance(x, dict) and "weight" in x for x in pairs
        )
        if not (pairs and weighted) or "feature_weight" in given or given.get("preset"):
            return given
        hard, soft = given.get("hard_weight", 0.5), given.get("soft_weight", "rest")
        if soft == "rest" and isinstance(hard, int | float):
            soft = 1 - hard
        elif hard == "rest" and isinstance(soft, int | float):
            hard = 1 - soft
        return given | {"hard_weight": hard, "soft_weight": soft, "feature_weight": 1}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        weights = [getattr(self, name) for name in WEIGHTS]
        if weights.count("rest") > 1:
            raise ValueError("only one weight can be `rest`, which is soft_weight's default")
        if weights.count(0) == len(weights):
            raise ValueError("all three weights are 0; raise one")
        if self.feature_weight != 0 and not self.features:
            raise ValueError(
                "feature_weight is set but `features` names no layers; "
                "add some, as in [{student: layer2, teacher: layer2}], or set it to 0"
            )
        if self.features and "feature_weight" not in self.model_fields_set:
            raise ValueError("`features` needs a feature_weight, a preset, or a weight on each")
        moving = self.temperature
        if isinstance(moving, Schedule) and 0 in (moving.start, moving.end) and not moving.floor:
            raise ValueError("the temperature must stay greater than 0")
        return self

    @property
    def active_features(self) -> tuple[FeaturePair, ...]:
        return self.features if self.uses_teacher and self.feature_weight != 0 else ()

    @property
    def uses_teacher(self) -> bool:
        idle = (0, "rest") if self.hard_weight == 1 else (0,)
        return not (self.soft_weight in idle and self.feature_weight in idle)

    def without_teacher(self) -> "LossConfig":
        """The loss of the baseline, and of a teacher in training."""
        return LossConfig(hard_weight=1, soft_weight=0, **self.model_dump(include={*OF_THE_LABELS}))
