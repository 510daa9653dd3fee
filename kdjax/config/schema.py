"""What a config can say. docs/config.md is generated from these classes."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from kdjax.config.fields import (
    OBJECT,
    AnyCase,
    Count,
    Fraction,
    Location,
    Natural,
    NonNegative,
    Number,
    OneOrMore,
    Place,
    Positive,
    Section,
    Size,
    Text,
)
from kdjax.config.loss import LossConfig, Schedule
from kdjax.config.training import AUTO, Precision, TrainConfig

LANGUAGE = "language_model"
RUN_FORMAT_VERSION = 3
_NOT_FOR_LANGUAGE = {
    "data": "labelled inputs label classes image_size shape tokens",
    "teacher": "classes max_tokens input_size",
    "student": "max_tokens input_size",
    "loss": "class_weights label_smoothing standardize",
}


class DataConfig(Section):
    """Where examples come from."""

    source: Location
    """demo, hf:ORG/NAME, tfds:NAME, FILE.npz, a table, or a folder of images or of tables."""
    validation: NonNegative = 0
    """Training examples to hold out if the source has no validation split: a share or a count."""
    labelled: Count | None = None
    """Keep this many training labels, in proportion by class, and treat the rest as unlabelled."""
    limit: Count | None = None
    """Train on a seeded sample of this many examples. Scarce labels are kept first."""
    inputs: Annotated[tuple[Text, ...], OneOrMore] = ()
    """A table's columns to learn from: a text, a pair, image paths, or numbers and categories."""
    label: Annotated[tuple[Text, ...], OneOrMore] = ()
    """A table's labels, in one column or several; by default `label` or the only one left."""
    encoding: str = "utf-8"
    """Of a table's file."""
    seed: Natural = 0
    """Seeds the splits and the augmented views, so that runs with other seeds share them."""
    classes: Count | tuple[Text, ...] | None = None
    """The number of classes or their names in order; by default taken from the data."""
    image_size: Size | None = None
    """Image files are scaled and centre-cropped to this; by default their common size, or 224."""
    shape: tuple[Count, ...] | None = None
    """The channels-last shape of one example, for arrays saved flattened or ambiguously."""
    kind: Annotated[Literal["pixels", "numbers", "text", "table"], AnyCase] | None = None
    """What arrays hold, or for a table, `text` or `table`. By default it goes by their values."""
    pixel_range: tuple[Number, Number] | None = None
    """The values of black and white in float arrays and in image files of over 8 bits."""
    tokens: bool = False
    """The inputs are integer ids, which the models get unchanged."""
    sequence_length: Annotated[Count, Field(ge=8, le=2**17)] | None = None
    """For a language model, the tokens in a row of a batch; by default 512, if it can read them."""
    memory_gb: NonNegative = 2
    """A split up to this size stays on the device; a larger one is streamed."""

    _run_version: int = pydantic.PrivateAttr(RUN_FORMAT_VERSION)

    @property
    def run_version(self) -> int:
        """The format version that the run started in, whose reading of the data it keeps."""
        return self._run_version

    def with_run_version(self, version: int) -> Self:
        """Returns a copy with that `run_version`, which no config file can set."""
        config = self.model_copy()
        config._run_version = version
        return config

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.source.startswith("tfds:") and (self.classes or self.shape or self.tokens):
            raise ValueError("a TFDS set states its own classes and shape; remove those keys")
        if self.tokens and self.kind:
            raise ValueError(f"the inputs cannot be both tokens and {self.kind}; remove one key")
        if self.pixel_range and (self.tokens or self.kind == "numbers"):
            raise ValueError("pixel_range is for pixels; remove it")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range is black and then white, as in [0, 4095]")
        return self


class ModelConfig(Section):
    """A model and the preprocessing it expects."""

    model: Annotated[str, AnyCase] | None = None
    """A built-in name or package.module:factory. Model folders and the Hub name their own."""
    options: dict[str, pydantic.JsonValue] = Field(default_factory=dict)
    """Keyword arguments of the model."""
    weights: Place | None = None
    """A model folder of kdjax, timm or transformers; hf:REPO[@REVISION]; or a file of weights."""
    weights_key: str | None = None
    """Which set to take from a file that holds several, such as `state_dict_ema`."""
    input_size: Size | None = None
    """Resize images to this for this model only."""
    mean: Annotated[tuple[Number, ...], OneOrMore] | None = None
    """Per channel, on a 0 to 1 scale; by default that of the weights' source, or of the data."""
    std: Annotated[tuple[Positive, ...], OneOrMore] | None = None
    """Likewise."""
    max_tokens: Annotated[Count, Field(ge=8)] | None = None
    """Cut texts to this many tokens; by default to as many as the model can read."""


class CutConfig(Section):
    """What a student keeps of the text model or MLP that it is cut out of."""

    layers: Count | None = None
    """This many, evenly spaced."""
    heads: Count | None = None
    """In each layer, this many attention heads: those that are most active on the data."""
    hidden: Count | None = None
    """In each layer, this many hidden units, likewise."""
    weights: Place | None = None
    """What to cut; by default `teacher.weights`, as they are before any fine-tuning here."""


class StudentConfig(ModelConfig):
    """The model to train, and the preprocessing it expects."""

    from_teacher: CutConfig | None = None
    """In place of `weights`: start from part of the teacher."""

    @property
    def origin(self) -> str | None:
        """The weights that it starts from, whole or in part."""
        return self.from_teacher.weights if self.from_teacher else self.weights


class TeacherConfig(ModelConfig):
    """The model to learn from. It has the student's keys but `from_teacher`, and these.

    Without `weights` it is trained first. Its `model` can also be torch:package.module:factory,
    and its `weights` a .onnx file.
    """

    train: TrainConfig = TrainConfig()
    """How to train or fine-tune it, with the keys of `train`."""
    finetune: Annotated[bool | Literal["head"], AnyCase] = False
    """`head` fits only a new linear head. `true` trains on from `weights`, by `teacher.train`."""
    head_on: str | None = None
    """The feature that `finetune: head` reads; by default `pooled`, or for texts, `mean`."""
    precision: Precision | None = None
    """Of its arithmetic while it teaches; by default the student's."""
    min_accuracy: Fraction | None = None
    """Stop if its mean accuracy over the classes is below this; by default, if near chance."""
    classes: tuple[Text, ...] | None = None
    """The data's classes in the order of its outputs, if that differs from the data's."""
    top_k: Annotated[Count, Field(le=4096)] | None = None
    """For a language model: store this many logits for each token, so that it runs only once."""
    logits: Location | None = None
    """In place of a model: a .npy of logits for x_train, or a .npz with `train` and `test`."""
    ensemble: tuple["TeacherConfig", ...] = ()
    """In place of one model: trained teachers whose logits are averaged."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.model or self.weights or self.logits or self.ensemble):
            raise ValueError("give it a model, weights, logits or an ensemble")
        if sum(map(bool, (self.weights, self.logits, self.ensemble))) > 1:
            raise ValueError("give only one of weights, logits and ensemble")
        if self.finetune is True and (not self.weights or self.runs_in_torch or self.is_onnx):
            raise ValueError("finetune: true needs `weights` and a Flax model; try finetune: head")
        if self.fits_head and (self.needs_training or self.logits or self.ensemble):
            raise ValueError("finetune: head needs one trained model; give it `weights`")
        if self.classes and (self.needs_training or self.fits_head):
            raise ValueError("a teacher that is trained here has the data's classes; remove them")
        if any(
            member.needs_training or member.fits_head or member.logits for member in self.ensemble
        ):
            raise ValueError("each member of an ensemble must be a model that is already trained")
        return self

    @property
    def runs_in_torch(self) -> bool:
        return (self.model or "").startswith("torch:")

    @property
    def is_onnx(self) -> bool:
        return (self.weights or "").lower().endswith(".onnx")

    @property
    def fits_head(self) -> bool:
        return self.finetune == "head"

    @property
    def is_object(self) -> bool:
        """Whether it stands for an object that was passed to `kdjax.distill`."""
        return (self.model or "").startswith(OBJECT)

    @property
    def needs_training(self) -> bool:
        given = self.weights or self.logits or self.ensemble or self.runs_in_torch or self.is_object
        return self.finetune is True or not given


class SweepConfig(Section):
    """What `kdjax sweep` tries; `kdjax train` ignores it."""

    grid: dict[str, Annotated[list[Any], OneOrMore, Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """Dotted keys and the values to try; by default temperatures and weights for the classes."""
    seeds: Annotated[tuple[Natural, ...], OneOrMore] = ()
    """Each setting is trained once with each; by default only with `seed`."""
    prune: bool | None = None
    """Drop the worse half of the settings at 1/4 and 1/2 of the epochs; on for the default grid."""
    choose: bool = True
    """Rank the settings on validation data. With false, none is held out and none is chosen."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.choose and (self.prune or not self.grid):
            raise ValueError("with `choose: false`, give a grid and do not prune it")
        return self


class Config(Section):
    """One run."""

    task: Annotated[str, AnyCase] = "classification"
    """What is predicted: classification, multilabel, regression or language_model."""
    seed: Natural = 0
    """Seeds the initial weights, the order of examples and dropout."""
    workdir: Place = Field("runs/run", validate_default=True)
    """The run's folder, or gs://BUCKET/NAME. A config file's default is runs/ and its name."""
    baseline: bool = True
    """Also train the student without a teacher."""
    confirm: Annotated[Literal["auto", True, False], AnyCase] = "auto"
    """Train what a firm verdict needs. `auto` adds at most half of the run's cost, or a minute."""
    metric: Annotated[str, AnyCase] | None = None
    """What the verdict compares and a sweep ranks by; by default the first of the task's."""
    checkpoint_seconds: NonNegative | None = None
    """Time between checkpoints; by default 30 s, or more if that would cost over 2%."""
    data: DataConfig
    teacher: TeacherConfig
    student: StudentConfig
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    sweep: SweepConfig = SweepConfig()

    @property
    def teacher_precision(self) -> str:
        return self.teacher.precision or self.train.precision

    @property
    def can_be_lengthened(self) -> bool:
        """Whether more epochs would leave all the earlier steps as they are."""
        moving = [
            x for x in vars(self.loss).values() if isinstance(x, Schedule) and x.end is not None
        ]
        is_open = self.train.schedule in ("constant", "step") and not self.train.steps
        is_open &= self.train.epochs != AUTO
        return is_open and all(schedule.epochs for schedule in moving)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _unsoftened_language(cls, given: Any) -> Any:
        is_language = isinstance(given, dict) and str(given.get("task")).lower() == LANGUAGE
        if is_language and isinstance(loss := given.get("loss") or {}, dict):
            return given | {"loss": {"temperature": 1} | loss}
        return given

    @pydantic.model_validator(mode="after")
    def _suits_its_task(self) -> Self:
        if self.task != LANGUAGE:
            if self.teacher.top_k or self.data.sequence_length:
                raise ValueError(f"top_k and sequence_length are for task: {LANGUAGE}; remove them")
            return self
        for section, keys in _NOT_FOR_LANGUAGE.items():
            for key in (key for key in keys.split() if getattr(getattr(self, section), key)):
                raise ValueError(f"a language model has no use for {section}.{key}; remove it")
        teacher = self.teacher
        if not teacher.weights or teacher.runs_in_torch or teacher.is_onnx or teacher.fits_head:
            raise ValueError(
                "a language model's teacher.weights are hf:REPO or a folder, and its finetune is "
                "true or false; set them so"
            )
        if teacher.top_k and self.loss.active_features:
            raise ValueError("teacher.top_k stores no features; set it to null, or match none")
        return self

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if cut := self.student.from_teacher:
            if self.student.model or self.student.weights:
                raise ValueError("with student.from_teacher, set student.model and weights to null")
            if not (cut.weights or self.teacher.weights):
                raise ValueError("student.from_teacher needs teacher.weights; give some")
        elif not (self.student.model or self.student.weights):
            raise ValueError("student.model is missing; name one, such as mlp or resnet20")
        if self.teacher.logits and self.train.augment.for_teacher.distinct_views != 1:
            raise ValueError(
                "teacher.logits belong to the unaugmented examples; remove train.augment, "
                "set its student_only, or give a teacher model"
            )
        if (self.teacher.logits or self.teacher.ensemble) and self.loss.active_features:
            raise ValueError("loss.features needs one teacher model, not logits or an ensemble")
        return self
