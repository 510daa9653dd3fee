"""From a table of texts to a student in use."""

import json
import shutil

import numpy as np
import pytest
import transformers
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import kdjax
from kdjax import KdjaxError
from kdjax.runs import evaluation, exporting, single
from kdjax.runs.members import plan_points
from kdjax.runs.planner import Planner
from tests import helpers
from tests.text import tiny

TRAIN = {"epochs": 4, "batch_size": 32, "learning_rate": 3e-3, "schedule": "linear"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A teacher with no head is fine-tuned. It has other token ids than its student."""
    root = tmp_path_factory.mktemp("text")
    tiny.saved(root / "bert", "BertForMaskedLM", tiny.VOCABULARY[:5] + tiny.VOCABULARY[:4:-1])
    tiny.saved(root / "small", "DistilBertModel", num_hidden_layers=1)
    texts, labels = tiny.reviews(800)
    tiny.write_rows(root / "reviews.csv", ["id", "Review", "label"], range(800), texts, labels)
    kdjax.distill(
        workdir=root / "run",
        confirm=False,
        data={"source": root / "reviews.csv", "labelled": 300},
        teacher={"weights": root / "bert", "train": TRAIN},
        student={"weights": root / "small"},
        train=TRAIN | {"augment": {"mask": 0.05, "replace": 0.05, "views": 2}},
    )
    exporting.export(root / "run/teacher", "huggingface", root / "tuned", None)
    return root


@pytest.fixture
def job(root, tmp_path):
    return {
        "workdir": str(tmp_path / "run"),
        "baseline": False,
        "confirm": False,
        "data": {"source": str(root / "reviews.csv")},
        "teacher": {"weights": str(root / "tuned")},
        "student": {"weights": str(root / "small")},
        "loss": {"hard_weight": 0},
        "train": TRAIN,
    }


def test_the_student_learns_and_stands_alone(root, tmp_path):
    assert helpers.summary(root / "run")["student"]["test_accuracy"] > 0.9
    shutil.copytree(root / "run/student", model := tmp_path / "model")
    texts, labels = tiny.reviews(40, seed=1)
    table = tiny.write_rows(tmp_path / "new.csv", ["LABEL", "words"], labels, texts)
    lines = [*map(json.loads, helpers.run("predict", model, table).splitlines())]
    answers = np.array(["no", "yes"])[kdjax.load(model)(texts).argmax(1)]
    assert [(x["line"], x["class"]) for x in lines] == list(enumerate(answers, 2))
    assert evaluation.evaluate(model, str(table), None)["accuracy"] == (answers == labels).mean()
    assert kdjax.load(model)([]).shape == (0, 2)
    with pytest.raises(KdjaxError, match="list of strings"):
        kdjax.load(model)([1, 2])


def test_the_baseline_gets_its_texts_unedited(job):
    job["train"] = TRAIN | {"augment": {"replace": 0.2}}
    config = kdjax.load_config(job | {"sweep": {"grid": {"train.augment.mask": [0.1, 0.2]}}})
    *taught, baseline = plan_points(Planner(config), config)
    assert [one.stages[0].loader().augment.edits for one in [*taught, baseline]] == [1, 1, 0]
    assert baseline.is_baseline and not baseline.changes
    (alone,) = single._plan(Planner(kdjax.load_config(job | {"baseline": True}))).baselines
    assert not alone.loader().augment.edits


def test_int8(root, tmp_path, capsys):
    for name, data in ("float.onnx", None), ("int8.onnx", str(root / "reviews.csv")):
        exporting.export(root / "run/student", "onnx", tmp_path / name, None, data)
    assert (tmp_path / "int8.onnx").stat().st_size < (tmp_path / "float.onnx").stat().st_size / 1.5
    before, after = (float(x[:-1]) for x in capsys.readouterr().out.split() if x.endswith("%"))
    assert abs(before - after) < 1


def test_unused_embeddings_stay_as_they_were(root):
    start = tiny.opened(root / "small", ["a", "b"], trains=True).variables.params["words.weight"]
    moved = (helpers.weights(root / "run")["words.weight"] != start).any(1)
    assert np.array(tiny.VOCABULARY)[~moved].tolist() == ["[PAD]", "unused"]


def test_with_no_labels_it_reports_agreement(job, tmp_path):
    tiny.write_rows(tmp_path / "t.csv", ["text"], [f"{x}, ba" for x in tiny.reviews(800)[0]])
    summary = kdjax.distill(job, data=tmp_path / "t.csv", baseline=True)
    assert summary["student"]["test_agreement"] > 0.9 and "baseline" not in summary
    assert "test_accuracy" not in summary["student"]
    assert kdjax.load(tmp_path / "run/student").class_names == ["no", "yes"]


def test_labels_are_matched_by_name_or_their_order_is_refused(job, root, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(root / "tuned")
    for parameter in model.classifier.parameters():
        parameter.data = parameter.data.flip(0)
    for folder, names in ("named", ["YES", "NO"]), ("unnamed", ["LABEL_0", "LABEL_1"]):
        shutil.copytree(root / "tuned", tmp_path / folder)
        model.config.id2label = dict(enumerate(names))
        model.save_pretrained(tmp_path / folder)
    with pytest.raises(KdjaxError, match="another order"):
        kdjax.distill(job, teacher=tmp_path / "unnamed", workdir=tmp_path / "other")
    assert kdjax.distill(job, teacher=tmp_path / "named")["teacher"]["test_accuracy"] > 0.9


def test_a_student_cut_from_the_teacher_learns_from_its_layers(job, tmp_path):
    features = [{"loss": name, "weight": 0.5} for name in ("hidden", "minilm")]
    cut = {"from_teacher": {"layers": 1, "heads": 2, "hidden": 16}}
    summary = kdjax.distill(job, student=cut, loss={"features": features})
    first, *_, last = helpers.rows(tmp_path / "run")
    assert (
        summary["student"]["test_accuracy"] > 0.9 and last["feature_loss"] < first["feature_loss"]
    )
    assert helpers.weights(tmp_path / "run")["blocks.0.attn.qkv.weight"].shape == (48, 32)
    with pytest.raises(KdjaxError, match="tokenizers or limits differ"):
        kdjax.distill(job, loss={"features": features}, workdir=tmp_path / "other")


def test_cutting_takes_the_idle_heads_and_units(tmp_path):
    model = tiny.saved(tmp_path)
    for layer in model.bert.encoder.layer:
        for linear, idle in (
            (layer.attention.self.value, slice(8, 16)),
            (layer.intermediate.dense, slice(5, 25)),
        ):
            linear.weight.data[idle] = linear.bias.data[idle] = 0
    model.save_pretrained(tmp_path)
    texts = tiny.reviews(20)[0]
    cut = tiny.opened(None, texts, from_teacher={"weights": tmp_path, "heads": 3, "hidden": 28})
    np.testing.assert_allclose(cut(texts), tiny.opened(tmp_path, texts)(texts), atol=1e-5)


def test_any_other_classifier_teaches_through_pytorch(job, tmp_path):
    model = tiny.saved(tmp_path / "electra", "ElectraForSequenceClassification")
    texts, labels = tiny.reviews(80)
    train_texts, train_labels = tiny.reviews(80, seed=1)
    data = {"x_train": train_texts, "y_train": train_labels, "x_test": texts, "y_test": labels}
    teacher = {"weights": tmp_path / "electra", "min_accuracy": 0, "classes": ["no", "yes"]}
    kdjax.distill(job, data=data, teacher=teacher)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "electra")
    found = np.load(tmp_path / "run/predictions/teacher.npy")
    np.testing.assert_allclose(found, tiny.their_logits(model, tokenizer, texts), atol=1e-5)


def test_an_estimator_or_a_head_teaches(job, root, tmp_path):
    fitted = make_pipeline(CountVectorizer(), LogisticRegression()).fit(*tiny.reviews(100, seed=2))
    assert kdjax.distill(job, teacher=fitted)["student"]["test_accuracy"] > 0.9
    headed = {"weights": root / "tuned", "finetune": "head"}
    summary = kdjax.distill(job, teacher=headed, workdir=tmp_path / "other")
    assert summary["student"]["test_accuracy"] > 0.9


def test_more_epochs_continue_a_run_exactly(job, tmp_path):
    train = {"batch_size": 32, "augment": {"replace": 0.1}}
    for folder, epochs in ("run", 1), ("run", 2), ("whole", 2):
        kdjax.distill(job, workdir=tmp_path / folder, train=train | {"epochs": epochs})
    np.testing.assert_equal(*(helpers.weights(tmp_path / one) for one in ("run", "whole")))


def test_numbers_are_predicted_alike_in_transformers(job, root, tmp_path):
    texts, labels = tiny.reviews(400)
    tiny.write_rows(
        tmp_path / "t.csv", ["text", "stars"], texts, np.where(labels == "yes", "40,5", "10")
    )
    teacher = {"weights": root / "bert", "train": TRAIN}
    kdjax.distill(job, task="regression", data=tmp_path / "t.csv", teacher=teacher)
    exporting.export(tmp_path / "run/student", "huggingface", tmp_path / "out", None)
    theirs = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    ours = kdjax.load(tmp_path / "run/student")(texts[:4])[:, 0]
    np.testing.assert_allclose([one["score"] for one in theirs(texts[:4])], ours, rtol=1e-4)
    assert ours[1] > 30 > 20 > ours[0]


def test_cut_texts_are_counted_and_models_must_suit_the_data(job, digits, capsys):
    kdjax.distill(job, ["student.max_tokens=8", "train.epochs=1"])
    assert "are cut to 8 tokens" in capsys.readouterr().out
    for changes in {"student": "mlp"}, {"data": digits}:
        with pytest.raises(KdjaxError, match=r"reads? text"):
            kdjax.distill(job, **changes)
