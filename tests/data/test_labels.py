"""A table's labels: ClassLabel columns, -1, lists, and labels that are absent or too long."""

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.sources import open_split, read_source
from kdjax.runs.given import take_objects
from kdjax.tasks import find_task
from tests import helpers

NLI_NAMES = ["entailment", "neutral", "contradiction"]


def make_columns(labels, prefix="train"):
    texts = [f"this is {prefix} sentence {index}" for index in range(len(labels))]
    return {"text": texts, "label": labels}


def write_labels(path, labels, feature=None):
    columns = make_columns(labels, path.stem)
    if path.suffix == ".parquet":
        dataset = datasets.Dataset.from_dict(columns)
        (dataset.cast_column("label", feature) if feature else dataset).to_parquet(path)
    elif path.suffix == ".csv":
        pd.DataFrame(columns).to_csv(path, index=False)
    else:
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def read_contents(path, task="classification", **options):
    return read_source(DataConfig(source=path, **options), find_task(task))


def test_class_labels_keep_their_names_and_order_and_minus_one_is_unlabelled(tmp_path):
    feature = datasets.ClassLabel(names=NLI_NAMES)
    write_labels(tmp_path / "train.parquet", [2, -1, 0, 2], feature)
    write_labels(tmp_path / "test.parquet", [1, -1, 0], feature)
    contents = read_contents(tmp_path)
    assert list(contents.task.names) == NLI_NAMES
    assert contents.splits["train"].labels.tolist() == [2, -1, 0, 2]
    assert contents.splits["test"].labels.tolist() == [1, 0]
    assert contents.passed_over == ("1 test rows of test.parquet, which have no label",)
    assert contents.task.order_of(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]) == (2, 1, 0)

    reordered = read_contents(tmp_path, classes=sorted(NLI_NAMES))
    assert reordered.splits["train"].labels.tolist() == [0, -1, 1, 0]
    numbered = open_split(DataConfig(source=tmp_path), contents.modality, helpers.numbered(3))
    assert numbered.labels.tolist() == [1, 0]


def test_classes_that_share_a_name_stay_apart(tmp_path):
    # Early releases of `datasets` wrote such names.
    feature = {"names": ["crane", "heron", "crane"], "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    table = pyarrow.table(make_columns([2, 0, 1]), metadata=metadata)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    contents = read_contents(tmp_path / "a.parquet")
    assert contents.task.names == ("crane", "heron", "crane (2)")
    assert contents.splits["train"].labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("labels", "classes", "expected_names", "expected_labels"),
    [
        ([-1, 1, 1], None, ("-1", "1"), [0, 1, 1]),
        ([-2, -1, 0, 1], None, ("-2", "-1", "0", "1"), [0, 1, 2, 3]),
        ([-1, 0, 1, 2], None, ("0", "1", "2"), [-1, 0, 1, 2]),
        ([-1, "cat", "dog"], None, ("cat", "dog"), [-1, 0, 1]),
        ([-1, 0, 1], [-1, 0, 1], ("-1", "0", "1"), [0, 1, 2]),
        ([-1, 0, 1], 2, ("0", "1"), [-1, 0, 1]),
    ],
)
def test_minus_one_in_a_plain_file(labels, classes, expected_names, expected_labels, tmp_path):
    contents = read_contents(write_labels(tmp_path / "a.csv", labels), classes=classes)
    assert contents.task.names == expected_names
    assert contents.splits["train"].labels.tolist() == expected_labels


def test_minus_one_beside_zero_and_one_is_ambiguous(tmp_path):
    with pytest.raises(KdjaxError, match=r"data.classes=\[-1, 0, 1\] or data.classes=\[0, 1\]"):
        read_contents(write_labels(tmp_path / "a.csv", [-1, 0, 1]))


@pytest.mark.parametrize(
    ("task", "labels"), [("classification", [0, 1] * 3), ("regression", [-1.0, 2.5, 0.5])]
)
def test_a_test_split_of_minus_ones_leaves_validation_to_be_scored(task, labels, tmp_path):
    write_labels(tmp_path / "train.jsonl", labels)
    write_labels(tmp_path / "validation.jsonl", labels[:2])
    write_labels(tmp_path / "test.jsonl", [-1] * 4)
    config = DataConfig(source=tmp_path)
    data = helpers.open_dataset(config, find_task(task))
    assert data.train.labels.ravel().tolist() == labels
    assert (data.test.origin, data.test.labels.ravel().tolist()) == ("validation.jsonl", labels[:2])
    assert open_split(config, data.modality, data.task).origin == "validation.jsonl"


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize(
    ("labels", "expected_names"),
    [
        ([["refund", "billing"], [], None, ["late"]], ("billing", "late", "refund")),
        ([[10, 0], [], None, [2]], ("0", "2", "10")),
        ([[1, 0, 1], [0, 0, 0], None, [0, 1, 0]], ("0", "1", "2")),
    ],
)
def test_a_list_of_labels_gives_several_classes(labels, expected_names, suffix, tmp_path):
    contents = read_contents(write_labels(tmp_path / f"a{suffix}", labels), "multilabel")
    assert (contents.task.names, contents.modality.columns) == (expected_names, ("text",))
    assert contents.splits["train"].labels.tolist() == [[1, 0, 1], [0] * 3, [-1] * 3, [0, 1, 0]]


def test_a_list_of_class_labels_is_read_by_name_in_evaluation(tmp_path):
    feature = datasets.List(datasets.ClassLabel(names=["joy", "anger", "fear"]))
    contents = read_contents(
        write_labels(tmp_path / "a.parquet", [[0, 1], [1, 0]], feature), "multilabel"
    )
    assert contents.task.names == ("joy", "anger", "fear")
    assert contents.splits["train"].labels.tolist() == [[1, 1, 0]] * 2
    config = DataConfig(source=write_labels(tmp_path / "b.jsonl", [["fear"], ["Joy"]]))
    split = open_split(config, contents.modality, contents.task)
    assert split.labels.tolist() == [[0, 0, 1], [1, 0, 0]]


def test_a_vector_label_gives_several_targets(tmp_path):
    path = write_labels(tmp_path / "a.jsonl", [[0.5, -1], [2, 3]])
    contents = read_contents(path, "regression")
    assert contents.task.names == ("label[0]", "label[1]")
    assert contents.splits["train"].labels.tolist() == [[0.5, -1], [2, 3]]


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", [["a"], ["a", "b"]], "line 2 has .* set task=multilabel"),
        ("classification", ["a", "b", "x" * 20_400], "line 3 has a label of 20,400 characters"),
        ("multilabel", [["a"], ["b" * 2000]], "line 2 has a label of 2,000 characters"),
        ("regression", [None, None], "a.jsonl has no labels, which task=regression needs"),
        ("regression", [[1, 2], [3]], "line 2 has .* a list of 2 numbers"),
    ],
)
def test_unusable_labels_are_refused_with_their_line(task, labels, message, tmp_path):
    with pytest.raises(KdjaxError, match=message):
        read_contents(write_labels(tmp_path / "a.jsonl", labels), task)


def test_regression_without_labels_is_refused_when_a_teacher_names_the_target(tmp_path):
    (tmp_path / "a.txt").write_text("this is one sentence\nthis is another sentence\n")
    with pytest.raises(KdjaxError, match="has no labels, which task=regression needs"):
        read_contents(tmp_path / "a.txt", "regression", classes=["price"])


def test_a_long_label_from_python_is_refused_before_it_is_padded():
    data = {"x_train": np.zeros((3, 2)), "y_train": ["a", "b", "c" * 20_400]}
    with pytest.raises(KdjaxError, match="y_train has a label of 20,400 characters"):
        take_objects({"data": data})


def test_a_directory_of_unlabelled_images_needs_classes(tmp_path):
    helpers.write_images(tmp_path, helpers.images(4), [0] * 4, ["unlabelled"])
    with pytest.raises(KdjaxError, match="has only unlabelled images; add labelled ones"):
        read_contents(tmp_path)
    train = read_contents(tmp_path, classes=["cat", "dog"]).splits["train"]
    assert train.labels.tolist() == [-1] * 4
    np.testing.assert_array_equal(train.sample(4), helpers.images(4))
