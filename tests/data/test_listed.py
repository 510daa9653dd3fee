import json

import numpy as np
import pytest
from PIL import Image

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.tasks import find_task
from tests import helpers
from tests.helpers import open_dataset

LABELS = ["NA", "007", "né, e", "", "NA", "007", "né, e", "NA"]
CLEAN = "file,label,split\n" + "".join(
    f'pics/{row}.png,"{label}",{"train" if row < 6 else "test"}\n'
    for row, label in enumerate(LABELS)
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pics").mkdir()
    for row, picture in enumerate(helpers.images(8)):
        Image.fromarray(picture).save(tmp_path / f"pics/{row}.png")

    def read(text, saved_as="utf-8", task="classification", **keys):
        (tmp_path / "t.csv").write_bytes(text.encode(saved_as))
        return open_dataset(DataConfig(source=tmp_path / "t.csv", **keys), find_task(task))

    return read


def test_labels_stay_as_typed_and_an_empty_one_is_unlabelled(read):
    data = read(CLEAN)
    assert data.task.names == ("007", "NA", "né, e")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1, 0, 2, -1, 1, 0], [2, 1])
    np.testing.assert_array_equal(data.test.sample(2), helpers.images(8)[6:])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("é;", "é,").replace('"', ""),
        "My images,,\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("label,split", " Label , SPLIT").replace("test", "Test").replace("/", "\\"),
        CLEAN.replace("\n", ",x\n"),
    ],
)
def test_a_file_as_spreadsheets_save_it(text, read):
    assert read(text).fingerprint == read(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (CLEAN.replace('4.png,"NA"', "4.png,na"), "'NA' and 'na' look like one class"),
        (CLEAN.replace("pics/2", "pix/2"), "line 4 names .* which is no file"),
        (CLEAN.replace("test", "later"), "line 8 has the split 'later'"),
        (CLEAN.replace('"', ""), "line 4 has more cells"),
        (CLEAN.replace("label", "a").replace("split", "b"), "set data.label to one of file, a, b"),
        (CLEAN.partition("\n")[2], "headings"),
    ],
)
def test_what_is_ambiguous_is_refused(text, error, read):
    with pytest.raises(KdjaxError, match=error):
        read(text)


def test_another_encoding_must_be_named(read):
    with pytest.raises(KdjaxError, match=r"data\.encoding"):
        read(CLEAN, "cp1252")
    assert read(CLEAN, "cp1252", encoding="cp1252").task.names[2] == "né, e"


def test_columns_of_numbers(read):
    text = "file,age,mass,split\n" + "".join(
        f"pics/{n}.png,{n}.5,{-n},{'test' * (n > 5)}\n" for n in range(8)
    )
    data = read(text, task="regression", label=["age", "mass"])
    assert data.task.names == ("age", "mass") and data.test.labels.tolist() == [
        [6.5, -6],
        [7.5, -7],
    ]


def test_a_run_and_evaluate(config, arrays, tmp_path):
    helpers.write_images(tmp_path / "pics", arrays["x_train"], arrays["y_train"])
    rows = [f"{file},{file.parent.name}" for file in sorted(tmp_path.glob("pics/*/*"))]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,digit", *rows]))
    summary = kdjax.distill(config, data={"source": str(table)})
    scored = json.loads(helpers.run("evaluate", tmp_path / "run/student", "--data", table))
    assert scored["test_accuracy"] == summary["student"]["test_accuracy"] > 0.6


def test_a_limit_keeps_scarce_labels_and_every_class(arrays):
    few = helpers.dataset(arrays, labelled=30, limit=100).train
    assert (len(few), few.labelled.sum()) == (100, 30)
    assert np.bincount(helpers.dataset(arrays, limit=10).train.labels).tolist() == [1] * 10
    assert len(helpers.dataset(arrays, limit=10**6).train) == 603
