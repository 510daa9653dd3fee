"""A checkpoint's task and label names decide whether its head is kept, reordered or refused."""

import dataclasses
import functools

import numpy as np
import onnx
import pytest
import torch
import transformers

import kdjax
from kdjax import KdjaxError
from kdjax.config.loss import LossConfig
from kdjax.config.schema import DataConfig, StudentConfig, TeacherConfig
from kdjax.data.arrays import from_arrays
from kdjax.data.sources import divide
from kdjax.formats import model_folder
from kdjax.formats.onnx import to_onnx
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.saved_head import match_names
from kdjax.runs.planner import Planner
from kdjax.tasks.classification import Classification
from kdjax.tasks.regression import Regression
from kdjax.teachers.opening import open_teacher, with_needed_training
from tests import helpers
from tests.text import tiny

TEXTS = tiny.reviews(12)[0]
PIXELS = helpers.images(12)
CLASSES = "ant", "cat", "dog"
SAVED_CLASSES = "cat", "dog", "ant"  # a cycle, so that a permutation differs from its inverse
ORDER = [2, 0, 1]


def create_dataset(inputs, labels=None, task_type=Classification):
    labels = np.arange(12) % 3 if labels is None else labels
    config = DataConfig(source="demo", classes=CLASSES)
    arrays = {
        "x_train": inputs[:9],
        "y_train": labels[:9],
        "x_test": inputs[9:],
        "y_test": labels[9:],
    }
    return divide(from_arrays(arrays, config, task_type), config)


def create_text_dataset():
    return create_dataset(np.array(TEXTS, object))


def save_classifier(directory, names, class_name="BertForSequenceClassification", **settings):
    """Returns its logits for TEXTS."""
    model = tiny.saved(directory, class_name, id2label=dict(enumerate(names)), **settings)
    return tiny.their_logits(model, transformers.AutoTokenizer.from_pretrained(directory), TEXTS)


def create_mlp(task):
    predictor = helpers.predictor("mlp", classes=3, hidden=[4])
    model = dataclasses.replace(predictor.model, task=task, ending=task.own_ending)
    return dataclasses.replace(predictor, model=model)


def load_teacher(dataset, instance=None, **section):
    return open_teacher(TeacherConfig(**section), dataset, "float32", instance, None, LossConfig())


@pytest.mark.parametrize(
    ("output_names", "data_names", "expected"),
    [
        (("Dog", "cat", "ant"), CLASSES, ("dog", "cat", "ant")),
        (("1", "0"), ("0", "1"), ("1", "0")),
        (("LABEL_0", "LABEL_1"), ("yes", "no"), ("yes", "no")),
        (("NEGATIVE", "POSITIVE"), ("0", "1"), ("0", "1")),
        (("tench", "goldfish"), ("n01440764", "n01443537"), ("n01440764", "n01443537")),
        (("contradiction", "neutral", "entailment"), CLASSES, None),
        (("ant", "cat", "eel"), CLASSES, None),
        (("LABEL_0", "LABEL_1"), CLASSES, None),
    ],
)
def test_names_match_by_name_and_only_indices_by_position(output_names, data_names, expected):
    assert match_names(output_names, data_names) == expected


@pytest.mark.parametrize("role", ["student", "cut student", "fine-tuned teacher"])
def test_a_head_that_is_trained_is_reordered_by_name(role, tmp_path):
    logits = save_classifier(tmp_path, map(str.upper, SAVED_CLASSES))
    section = {
        "student": StudentConfig(weights=tmp_path),
        "cut student": StudentConfig(from_teacher={"weights": tmp_path, "layers": 2}),
        "fine-tuned teacher": TeacherConfig(weights=tmp_path, finetune=True),
    }[role]
    predictor = prepare_predictor(section, create_text_dataset(), 0, trains=True)
    np.testing.assert_allclose(predictor(TEXTS), logits[:, ORDER], atol=1e-5)


def test_a_cut_student_follows_teacher_classes(tmp_path):
    logits = save_classifier(tmp_path / "teacher", ["LABEL_0", "LABEL_1", "LABEL_2"])
    tiny.write_rows(tmp_path / "t.csv", ["text", "label"], tiny.reviews(90)[0], CLASSES * 30)
    config = kdjax.Config(
        workdir=tmp_path / "run",
        data={"source": tmp_path / "t.csv"},
        teacher={"weights": tmp_path / "teacher", "classes": SAVED_CLASSES},
        student={"from_teacher": {"layers": 2}},
    )
    planner = Planner(config)
    stage = planner.stage("student", config, planner.setup(config, tmp_path / "run"))
    np.testing.assert_allclose(stage.start(TEXTS), logits[:, ORDER], atol=1e-5)


@pytest.mark.parametrize("task_type", [Classification, Regression])
def test_the_head_of_a_kdjax_model_is_reordered_with_its_scale(task_type, tmp_path):
    is_regression = task_type is Regression
    scale = ((1.0, 20.0, 300.0), (1.0, 2.0, 3.0)) if is_regression else ()
    saved = create_mlp(task_type(SAVED_CLASSES, *scale))
    model_folder.save(saved, tmp_path / "model")
    labels = np.random.default_rng(0).normal(size=(12, 3)) if is_regression else None
    dataset = create_dataset(PIXELS, labels, task_type)
    student = prepare_predictor(StudentConfig(weights=tmp_path / "model"), dataset, 0, True)
    assert student.class_names == list(CLASSES)
    np.testing.assert_allclose(student(PIXELS), saved(PIXELS)[:, ORDER], rtol=1e-5, atol=1e-6)


OTHER_HEADS = {
    "NLI": (
        {"names": ["contradiction", "neutral", "entailment"]},
        r"contradiction, neutral, entailment.*teacher\.classes",
    ),
    "multi-label": (
        {"names": CLASSES, "problem_type": "multi_label_classification"},
        "problem_type=multi_label_classification.*set task=multilabel",
    ),
    "regression": (
        {"names": CLASSES, "problem_type": "regression"},
        "problem_type=regression.*set task=regression",
    ),
    "tokens": (
        {"names": CLASSES, "class_name": "DistilBertForTokenClassification"},
        r"architectures=\[DistilBertForTokenClassification\].*teacher\.finetune",
    ),
    "tokens, with a pooler": (
        {"names": CLASSES, "class_name": "BertForSequenceClassification"},
        r"architectures=\[BertForTokenClassification\]",
    ),
}


@pytest.mark.parametrize("kind", OTHER_HEADS)
def test_a_head_for_something_else_cannot_teach_and_is_replaced_for_training(kind, tmp_path):
    settings, message = OTHER_HEADS[kind]
    settings = {"class_name": "BertForSequenceClassification"} | settings
    id2label = dict(enumerate(settings.pop("names")))
    model = tiny.saved(tmp_path, settings.pop("class_name"), id2label=id2label, **settings)
    if kind == "tokens, with a pooler":  # as older releases of transformers saved them
        model.config.architectures = ["BertForTokenClassification"]
        model.config.save_pretrained(tmp_path)
    dataset = create_text_dataset()
    assert not with_needed_training(TeacherConfig(weights=tmp_path)).finetune
    with pytest.raises(KdjaxError, match=message):
        load_teacher(dataset, weights=tmp_path)
    params = prepare_predictor(StudentConfig(weights=tmp_path), dataset, 0, True).variables.params
    assert not np.allclose(params["head.weight"], model.classifier.weight.detach(), atol=0.01)
    np.testing.assert_array_equal(
        params["words.weight"], model.get_input_embeddings().weight.detach()
    )


def test_teacher_classes_overrides_the_saved_names(tmp_path):
    save_classifier(tmp_path, ["a", "b", "c"])
    teacher = load_teacher(create_text_dataset(), weights=tmp_path, classes=SAVED_CLASSES)
    assert teacher.predictor.class_names == list(SAVED_CLASSES)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_multilabel_teacher_without_labels_names_its_task(task, tmp_path):
    save_classifier(tmp_path / "teacher", CLASSES, problem_type="multi_label_classification")
    tiny.write_rows(tmp_path / "t.csv", ["text"], tiny.reviews(40)[0])
    expected = {
        "classification": r"is for task=multilabel.*no labelled test examples",
        "multilabel": "has no labels, which task=multilabel needs",
    }
    with pytest.raises(KdjaxError, match=expected[task]):
        kdjax.distill(
            task=task,
            workdir=tmp_path / "run",
            data={"source": tmp_path / "t.csv"},
            teacher={"weights": tmp_path / "teacher"},
            student={"from_teacher": {"layers": 1}},
        )


def test_an_onnx_file_or_a_loaded_model_for_something_else_is_refused(tmp_path):
    dataset = create_dataset(PIXELS)
    onnx.save(to_onnx(create_mlp(Classification(("a", "b", "c")))), tmp_path / "t.onnx")
    with pytest.raises(KdjaxError, match=r"\(a, b, c\).*teacher\.classes"):
        load_teacher(dataset, weights=tmp_path / "t.onnx")
    regressor = create_mlp(Regression(CLASSES, (0.0,) * 3, (1.0,) * 3))
    with pytest.raises(KdjaxError, match="has task=regression"):
        load_teacher(dataset, regressor, model="object:teacher")


@dataclasses.dataclass
class Prediction:
    class_scores: torch.Tensor


class WrappedLinear(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.linear, self.wrap = torch.nn.Linear(PIXELS[0].size, 3), wrap

    def forward(self, pixels):
        return self.wrap(self.linear(pixels.flatten(1)))


@pytest.mark.parametrize(
    "wrap",
    [
        Prediction,
        lambda logits: ((logits,),),
        lambda logits: {"out": {"main": logits}},
        lambda logits: logits.tolist(),
        lambda logits: (),
        lambda logits: None,
    ],
)
def test_logits_in_another_container_are_refused_with_the_remedy(wrap):
    load = functools.partial(load_teacher, model="object:teacher", mean=0, std=1)
    with pytest.raises(KdjaxError, match=r"the model returns .*wrap it .*`logits`"):
        load(create_dataset(PIXELS), WrappedLinear(wrap))
