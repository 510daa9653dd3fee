"""Hugging Face datasets and nested cells, from reading to prediction."""

import itertools
import json
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import kdjax
from kdjax import KdjaxError
from kdjax.config.loading import load_config
from kdjax.config.schema import DataConfig
from kdjax.data.sources import open_split, read_source
from kdjax.data.tables import inference
from kdjax.formats import model_folder
from kdjax.runs import deployed, evaluation, exporting
from kdjax.runs.given import take_objects
from kdjax.runs.planner import Planner
from kdjax.tasks import find_task
from tests import helpers
from tests.language import tiny

VECTORS = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
TEXTS = [f"this is sentence number {index}" for index in range(4)]
MODEL = {"model": "mlp", "options": {"hidden": [8]}}
TRAIN = {"epochs": 10, "batch_size": 32, "learning_rate": 0.05}


def read_contents(data, **options):
    sections, given = take_objects({"data": {"source": data} | options})
    config = DataConfig(**sections["data"])
    return read_source(config, find_task("classification"), given=given.arrays)


def make_image_dataset():
    images = [Image.fromarray(pixels) for pixels in helpers.images(6)]
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"])
    )
    return datasets.Dataset.from_dict({"image": images, "label": [0, 1] * 3}, features)


@pytest.mark.parametrize("form", ["object", "save_to_disk", "hub layout"])
def test_every_form_of_a_dataset_gives_its_pixels_and_splits(form, tmp_path):
    dataset = make_image_dataset()
    source = datasets.DatasetDict(train=dataset.select(range(4)), eval=dataset.select([5, 4]))
    if form == "save_to_disk":
        source.save_to_disk(tmp_path)
    elif form == "hub layout":
        for name, split in source.items():
            split.to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    contents = read_contents(source if form == "object" else tmp_path)
    assert contents.task.names == ("dog", "cat")
    assert contents.splits["validation"].labels.tolist() == [1, 0]
    np.testing.assert_array_equal(contents.splits["train"].sample(4), helpers.images(6)[:4])
    np.testing.assert_array_equal(contents.splits["validation"].sample(2), helpers.images(6)[:3:-1])


def test_evaluation_finds_the_label_column_by_its_class_names(tmp_path):
    size = datasets.ClassLabel(names=["small", "large"])
    dataset = make_image_dataset().add_column("size", [1, 1, 1, 0, 0, 0], feature=size)
    dataset.to_parquet(tmp_path / "a.parquet")
    contents = read_contents(dataset, label="size")
    split = open_split(DataConfig(source=tmp_path / "a.parquet"), contents.modality, contents.task)
    assert split.labels.tolist() == [1, 1, 1, 0, 0, 0]


def test_a_damaged_embedded_image_is_named_by_its_row(tmp_path):
    rows = make_image_dataset().data.to_pylist()
    rows[2]["image"]["bytes"] = b"damaged"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(KdjaxError, match=r"replace or remove .*a\.parquet row 3 "):
        read_contents(tmp_path / "a.parquet")


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_a_vector_in_a_cell_becomes_numbers(form, tmp_path):
    frame = pd.DataFrame({"vector": list(VECTORS), "size": 7.5, "label": [0, 1] * 60})
    source = frame
    if form != "frame":
        source = tmp_path / f"a.{form}"
        getattr(frame, f"to_{form}")(source, index=False)
    contents = read_contents(source)
    names = [column.name for column in contents.modality.columns]
    examples = pd.DataFrame(contents.splits["train"].sample(120), columns=names)
    expected = np.column_stack([VECTORS, frame["size"]])
    actual = examples[["vector[0]", "vector[1]", "vector[2]", "size"]]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_binary_text_is_decoded_and_other_nested_columns_are_named(tmp_path):
    columns = {
        "text": [text.encode() for text in TEXTS],
        "tokens": [text.split() for text in TEXTS],
        "meta": [{"page": 1}] * 4,
        "label": [0, 1] * 2,
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    contents = read_contents(tmp_path / "a.parquet")
    assert contents.splits["train"].sample(4)[:, 0].tolist() == TEXTS
    assert [note.split()[2] for note in contents.passed_over] == ["tokens,", "meta,"]
    with pytest.raises(KdjaxError, match=r"column tokens of .* holds lists"):
        read_contents(tmp_path / "a.parquet", inputs="tokens")


def test_one_list_among_texts_is_refused_with_its_line(tmp_path):
    rows = [{"text": text, "year": 2000, "label": 0} for text in [*TEXTS, ["a", "b"]]]
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(KdjaxError, match="line 5 has a list or an object under text"):
        read_contents(tmp_path / "a.json")


def test_unpaired_surrogates_from_python_are_replaced():
    texts = [*TEXTS, "this is half an emoji \ud83d"]
    frame = pd.DataFrame({"text": pd.Series(texts, dtype=object), "label": [0, 1, 0, 1, 0]})
    _, given = take_objects({"data": {"x_train": texts}})
    assert given.arrays["x_train"][4] == "this is half an emoji \ufffd"
    assert read_contents(frame).splits["train"].sample(5)[4, 0] == "this is half an emoji \ufffd"


def test_a_stream_or_a_transform_is_refused():
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    with pytest.raises(KdjaxError, match="IterableDataset, which has no length"):
        read_contents(dataset.to_iterable_dataset())
    with pytest.raises(KdjaxError, match="has a transform"):
        read_contents(dataset.with_transform(dict))


def test_only_saved_datasets_need_the_extra(tmp_path, monkeypatch):
    make_image_dataset().to_parquet(tmp_path / "a.parquet")
    make_image_dataset().save_to_disk(tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read_contents(tmp_path / "a.parquet").task.names == ("dog", "cat")
    with pytest.raises(KdjaxError, match=r"pip install .*datasets"):
        read_contents(tmp_path / "saved")


@pytest.fixture(scope="module")
def vector_run(tmp_path_factory):
    """A DatasetDict of vectors, and the directory of a run on it."""
    dataset = datasets.Dataset.from_dict({"vector": VECTORS, "label": (VECTORS[:, 0] > 0) * 1})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["low", "high"]))
    splits = dataset.train_test_split(24, shuffle=False)
    directory = tmp_path_factory.mktemp("run")
    kdjax.distill(
        data=splits,
        teacher=MODEL | {"train": TRAIN},
        student=MODEL,
        train=TRAIN,
        baseline=False,
        confirm=False,
        workdir=directory,
    )
    return splits, directory


def test_every_command_takes_a_saved_dataset(vector_run, tmp_path):
    splits, directory = vector_run
    student, saved = str(directory / "student"), str(tmp_path / "saved")
    splits.save_to_disk(saved)
    accuracy = helpers.summary(directory)["student"]["test_accuracy"]
    assert evaluation.evaluate(student, saved, None)["test_accuracy"] == accuracy > 0.8

    lines = [line for line in deployed.predict(student, [saved], None) if "(test)" in line["file"]]
    expected = np.array(["low", "high"])[kdjax.load(student)(splits["test"]).argmax(1)]
    assert [(line["line"], line["class"]) for line in lines] == list(enumerate(expected))
    assert np.mean(expected == np.where(VECTORS[96:, 0] > 0, "high", "low")) == accuracy

    exporting.export(student, "onnx", str(tmp_path / "int8.onnx"), None, saved)
    assert (tmp_path / "int8.onnx").is_file()


def test_predictions_start_before_a_table_is_read_to_its_end(vector_run, tmp_path, monkeypatch):
    student = str(vector_run[1] / "student")
    pd.DataFrame({"vector": VECTORS.tolist()}).to_csv(tmp_path / "a.csv")
    expected = list(deployed.predict(student, [str(tmp_path / "a.csv")], None))
    with (tmp_path / "a.csv").open("a") as file:
        file.write("120,malformed\n")
    monkeypatch.setattr(inference, "SHEET_ROWS", 8)
    predictions = deployed.predict(student, [str(tmp_path / "a.csv")], None)
    for line, expected_line in zip(itertools.islice(predictions, 60), expected[:60], strict=True):
        assert line == pytest.approx(expected_line, abs=1e-5)
    with pytest.raises(KdjaxError, match="line 122"):
        list(predictions)


def test_predict_reads_embedded_images(tmp_path):
    model_folder.save(helpers.predictor("mlp", classes=3), tmp_path / "model")
    make_image_dataset().to_parquet(tmp_path / "a.parquet")
    helpers.write_images(tmp_path / "images", helpers.images(6), [0] * 6)
    sources = [str(tmp_path / "a.parquet"), str(tmp_path / "images")]
    lines = list(deployed.predict(str(tmp_path / "model"), sources, None))
    probabilities = [line["probability"] for line in lines]
    assert [line["line"] for line in lines[:6]] == [1, 2, 3, 4, 5, 6]
    assert probabilities[:6] == pytest.approx(probabilities[6:], abs=1e-5)


def test_a_language_model_reads_a_dataset_as_it_reads_its_file(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    tiny.saved(tmp_path / "teacher", **sizes, max_position_embeddings=32)
    dataset = datasets.Dataset.from_dict({"text": tiny.texts(40)})
    dataset.to_json(tmp_path / "a.jsonl.gz", compression="gzip")
    fingerprints = []
    for source in dataset, tmp_path / "a.jsonl.gz":
        sections, given = take_objects({"data": {"source": source}})
        sections["teacher"] = {"weights": str(tmp_path / "teacher")}
        sections["student"] = {"from_teacher": {"hidden": 4}}
        config = load_config(sections | {"task": "language_model", "workdir": tmp_path / "run"})
        fingerprints.append(Planner(config, given).dataset(config.data).fingerprint)
    assert fingerprints[0] == fingerprints[1]
