"""Tables of texts, numbers and categories, as people save them."""

import json

import hypothesis
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import strategies as st
from sklearn import compose, ensemble, pipeline, preprocessing

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.tables import cells
from kdjax.data.tables.sheets import as_sheet
from kdjax.runs import deployed, evaluation, exporting
from tests.helpers import open_dataset

TEXTS = [
    "null",
    "NA",
    "007",
    'one, "two"\nthree',
    "東京は大きい",
    '" an open quote',
    "it was a long and winding film",
]
TABLE = """\
id,mass,age,town,label,split
1,1.5,30,Oslo,a,train
2,1200.25,,Rome,b,train
3,-2,NA,Oslo,,train
4,0.5,41,,a,test
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="t.csv", **keys):
        (tmp_path / name).write_bytes(text.encode())
        return open_dataset(DataConfig(source=tmp_path / name, **keys))

    return read


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_texts_and_labels_stay_as_typed_in_every_format(suffix, tmp_path):
    labels = ["null", "NA", "007", None, "NA", "007", "null"]
    frame = pd.DataFrame({"text": TEXTS, "label": labels})
    for name, rows in ("train", frame), ("Dev", frame[:3]), ("unlabelled", frame[["text"]][3:5]):
        path = tmp_path / f"{name}.{suffix}"
        if suffix.endswith("sv"):
            rows.to_csv(path, sep=",\t"[suffix == "tsv"], index=False)
        else:
            rows.to_parquet(path) if suffix == "parquet" else rows.to_json(
                path, orient="records", lines=True
            )
    data = open_dataset(DataConfig(source=tmp_path, kind="text"))
    assert data.task.names == ("007", "NA", "null") and data.test.labels.tolist() == [2, 1, 0]
    assert data.train.sample(9)[:, 0].tolist() == TEXTS + TEXTS[3:5]
    assert data.train.labels.tolist() == [2, 1, 0, -1, 1, 0, 2, -1, -1]


def test_an_unquoted_tsv_keeps_its_rows_and_a_stray_quote_in_a_csv_is_named(read):
    text = 'label\ttext\tsplit\na\t" so it goes\ttrain\nb\tand " on\ttrain\na\tthe end\ttest\n'
    assert read(text, "t.tsv", kind="text").train.sample(2)[:, 0].tolist() == [
        '" so it goes',
        'and " on',
    ]
    with pytest.raises(KdjaxError, match="line 2 has a stray quote"):
        read(text.replace("\t", ","), kind="text")


def test_numbers_categories_and_gaps(read):
    data = read(TABLE)
    # Rome occurs in one row only, so it has a negative code and no indicator.
    np.testing.assert_equal(
        data.train.sample(3), [[1.5, 30, 0], [1200.25, np.nan, -1], [-2, np.nan, 0]]
    )
    assert data.passed_over == ("the column id, which is an id",)
    assert data.modality.model_shape == (4,)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace(".", ","),
        "sep=;\n" + TABLE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        TABLE.replace("1200.25", '"$1,200.25"').replace("-2", "−2"),
        "Patients, 2026\n\n" + TABLE.replace("\n3", "\n,,,,,\n\n3"),
        TABLE.replace("mass", " MASS").replace("NA,Oslo", "n/a, oslo ").replace("a,test", "A,Test"),
        TABLE.replace(",", "\t"),
        TABLE.replace("-2", "2-").replace("1.5", "１.５").replace("30,Oslo", "30,Ｏslo"),
        TABLE + "Total,1200.25,71,,,\n",
    ],
)
def test_a_file_as_spreadsheets_save_it(text, read):
    assert read(text).fingerprint == read(TABLE).fingerprint


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("x,label\n" + "".join(f"{n}.5,a\n" for n in range(9)) + "3 kg,b\n", "line 11 has '3 kg'"),
        (TABLE.replace("-2", "#DIV/0!"), "line 4 has '#DIV/0!'"),
        ('x,label\n"1,200",a\n7,b\n', "thousands or decimals"),
        (TABLE.replace(",b,", ",A,"), "look like one class"),
        (TABLE.replace("age", "Mass"), "two columns named mass"),
        (TABLE.replace("label", "kind"), "set data.label"),
        ("fine film indeed,pos\nnot at all good,neg\nquite a good one,pos\n", "put headings above"),
    ],
)
def test_what_is_ambiguous_is_refused(text, error, read):
    with pytest.raises(KdjaxError, match=error):
        read(text)


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    mass, town = random.normal(5000, 300, 900), random.choice(["Oslo", "Rome", "Lima"], 900)
    age = np.where(random.random(900) < 0.2, np.nan, random.integers(20, 80, 900))
    label = np.where(((mass > 5000) & (town != "Rome")) | np.isnan(age), "yes", "no")
    return pd.DataFrame({"row": range(900), "mass": mass, "age": age, "town": town, "label": label})


@pytest.mark.parametrize(
    "leak", [lambda x: x.str.upper(), lambda x: (x == "yes") + np.arange(900) / 1e4]
)
def test_a_leak_is_pointed_out(leak, frame, read, caplog):
    read(frame.to_csv())
    assert "alone tells" not in caplog.text
    read(frame.assign(later=leak(frame.label)).to_csv())
    assert "The column later alone tells every label" in caplog.text


def test_the_table_config_from_a_file_to_onnx(frame, tmp_path):
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    summary = kdjax.distill(
        "table", [f"data.source={table}", "confirm=false"], workdir=tmp_path / "run"
    )
    assert summary["student"]["test_accuracy"] > 0.9
    model = kdjax.load(folder := tmp_path / "run/student")
    frame[["town", "age", "mass"]].rename(columns=str.upper).to_csv(other := tmp_path / "new.csv")
    lines = list(deployed.predict(folder, [other], None))
    assert [line["class"] == "yes" for line in lines] == list(model(frame).argmax(1))
    np.testing.assert_allclose(model(frame[:2].to_dict("records")), model(frame)[:2], atol=1e-5)
    scored = evaluation.evaluate(folder, str(table), None)
    assert scored["test_accuracy"] == summary["student"]["test_accuracy"]
    assert scored["examples"] == 900 - scored["training_examples_left_out"] < 150
    with pytest.raises(KdjaxError, match="no column mass"):
        model(frame.drop(columns="mass"))

    exporting.export(folder, "onnx", tmp_path / "m.onnx", None)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    towns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])[2]["categories"]
    inputs = np.stack([frame.mass, frame.age, frame.town.map(towns.index)], 1, dtype="f")
    np.testing.assert_allclose(session.run(None, {"inputs": inputs})[0], model(frame), atol=1e-3)


def test_a_data_frame_and_a_pipeline_that_reads_it_by_name(frame, tmp_path):
    encode = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough"
    )
    trees = pipeline.make_pipeline(encode, ensemble.HistGradientBoostingClassifier(max_iter=20))
    trees.fit(frame[["mass", "age", "town"]], frame.label)
    summary = kdjax.distill(
        "table", data=frame, teacher=trees, confirm=False, workdir=tmp_path / "run"
    )
    assert summary["teacher"]["test_accuracy"] > 0.97 and summary["student"]["test_accuracy"] > 0.9


def test_too_many_rows_are_refused_before_they_are_parsed(tmp_path):
    (file := tmp_path / "t.csv").write_text("x,label\n" + "1\n" * 20_000_000)
    with pytest.raises(KdjaxError, match="limit of 20,000,000 rows"):
        open_dataset(DataConfig(source=str(file)))


@hypothesis.given(st.lists(st.text("-+.019eE", max_size=5), min_size=1, max_size=4))
@hypothesis.example(["1.500", "2.250"])
@hypothesis.example(["0.5", "1.500", "", "-1e3"])
def test_the_quick_reading_of_numbers_is_the_careful_one(typed):
    sheet = as_sheet({"x": typed, "other": ["0,5"] * len(typed)}, "t")
    if (quick := cells._plain_numbers(typed)) is not None:
        np.testing.assert_array_equal(quick, cells._written_numbers(sheet, "x"))
