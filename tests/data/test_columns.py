"""A column's stored format, row identities, and trained models on other tables."""

import datetime
import decimal
import json

import hypothesis
import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import strategies as st

import kdjax
from kdjax import KdjaxError
from kdjax.config.loss import LossConfig
from kdjax.config.schema import DataConfig, StudentConfig, TeacherConfig
from kdjax.data.sources import open_split, read_source
from kdjax.data.tables import cells, dates
from kdjax.formats import model_folder
from kdjax.formats.onnx import to_onnx
from kdjax.formats.pretrained import prepare_predictor
from kdjax.tasks.classification import Classification
from kdjax.teachers.opening import open_teacher
from tests import helpers

ROW_COUNT = 120
UNIX_TIME = 1_700_000_000


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "mass": random.normal(70, 10, ROW_COUNT).round(1),
            "income": random.integers(500, 9000, ROW_COUNT),
            "town": random.choice(["Oslo", "Paris", "Rome"], ROW_COUNT),
            "label": np.resize(["no", "yes"], ROW_COUNT),
        }
    )


@pytest.fixture
def write_table(tmp_path):
    def write(frame, suffix="csv", **options):
        path = tmp_path / f"table{len(list(tmp_path.iterdir()))}.{suffix}"
        if suffix == "parquet":
            frame.to_parquet(path)
        elif suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, index=False, **options)
        return DataConfig(source=path)

    return write


@pytest.fixture
def save_model(write_table, tmp_path):
    """Saves an MLP with random weights for a table, and returns its directory."""

    def save(frame, **options):
        data = helpers.open_dataset(write_table(frame, **options))
        config = StudentConfig(model="mlp", options={"hidden": [16]})
        model_folder.save(prepare_predictor(config, data, 0, True), tmp_path / "model")
        return tmp_path / "model"

    return save


def get_encoder(directory):
    inputs = kdjax.load(directory).model.preprocessing.inputs
    return lambda rows: inputs.conform(rows, "the input").tolist()


def get_identities(config):
    return read_source(config, Classification).splits["train"].identities.tolist()


def test_a_decimal_comma_is_stored_with_the_model(frame, save_model):
    income = [f"{value:,}".replace(",", ".") for value in frame.income]
    encode = get_encoder(save_model(frame.assign(income=income), sep=";", decimal=","))
    row = {"mass": "71", "income": "8.200", "town": "Rome"}
    assert encode([row]) == [[71, 8200, 2]]
    assert encode([row, row | {"mass": "71,5"}]) == [[71, 8200, 2], [71.5, 8200, 2]]
    for mass in 55.125, np.float32(55.125), decimal.Decimal("55.125"):
        assert encode([row | {"mass": mass, "tags": "3,5"}]) == [[55.125, 8200, 2]]
    assert encode([row | {"mass": 8.125}, row | {"mass": "8.125"}])[1][0] == 8125


def test_an_ambiguous_number_in_a_table_of_another_format_is_refused(frame, save_model):
    encode = get_encoder(save_model(frame))
    row = {"mass": "71,5", "income": "8200", "town": "Rome"}
    assert encode([row]) == [[71.5, 8200, 2]]
    with pytest.raises(KdjaxError, match=r"'8\.200' under income, which is ambiguous"):
        encode([row | {"income": "8.200"}])


@hypothesis.given(
    st.lists(st.text("-+.,019e", max_size=6), min_size=1, max_size=4),
    st.sampled_from([".", ",", None]),
)
@hypothesis.example(["1.500", "0,5", "1,500", "2.5"], None)
def test_no_number_depends_on_another_cell(column, decimal_mark):
    expected = [cells.parse_numbers([cell], decimal_mark)[0] for cell in column]
    np.testing.assert_array_equal(cells.parse_numbers(column, decimal_mark), expected)


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d/%m/%Y",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%b %d, %Y",
    ],
)
def test_dates_are_numbers(pattern, frame, save_model):
    days = pd.date_range("2020-01-01", periods=ROW_COUNT, freq="11D")
    directory = save_model(frame.assign(day=days.strftime(pattern)))
    inputs = kdjax.load(directory).model.preprocessing.inputs
    future = datetime.datetime(2026, 5, 1, tzinfo=datetime.UTC)
    rows = frame[:3].assign(day=[future.strftime(pattern), future, None])
    seconds = inputs.conform(rows, "the input")[:, 3] + inputs.offsets[3]
    np.testing.assert_array_equal(seconds, [future.timestamp(), future.timestamp(), np.nan])
    with pytest.raises(KdjaxError, match="'soon' under day, which is not a date"):
        inputs.conform(rows.assign(day="soon"), "the input")


@hypothesis.given(st.datetimes(datetime.datetime(1900, 1, 1)), st.integers(-12, 12))
def test_iso_timestamps_keep_their_zone_and_fraction(timestamp, hours):
    timestamp = timestamp.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=hours)))
    assert dates.parse_date(timestamp.isoformat(), dates.ISO_PATTERN) == timestamp.timestamp()


def test_dates_whose_day_and_month_could_be_swapped_are_refused(frame, write_table):
    days = pd.date_range("2010-01-01", periods=ROW_COUNT, freq="MS").strftime("%d/%m/%Y")
    with pytest.raises(KdjaxError, match="may be %d/%m/%Y or %m/%d/%Y"):
        helpers.open_dataset(write_table(frame.assign(day=days)))


def test_unix_times_keep_their_resolution_through_load_and_onnx(frame, save_model):
    seconds = np.arange(ROW_COUNT) * 7 % 200
    frame = frame[["label"]].assign(time=seconds)
    expected = kdjax.load(save_model(frame))(frame)
    frame["time"] += UNIX_TIME
    model = kdjax.load(save_model(frame))
    assert len(np.unique(expected[:, 0])) == ROW_COUNT
    # Standardising removes the shift, so both models compute the same function.
    np.testing.assert_allclose(model(frame), expected, atol=0.05)
    assert len(np.unique(model(frame)[:, 0])) == ROW_COUNT
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    (logits,) = session.run(None, {"inputs": frame[["time"]].to_numpy(np.float64)})
    np.testing.assert_allclose(logits, model(frame), atol=1e-5)
    exact_in_float32 = np.float32([[UNIX_TIME + 128]])
    expected = model([{"time": UNIX_TIME + 128}])
    np.testing.assert_allclose(jax.jit(model)(exact_in_float32), expected, atol=1e-5)


def test_an_estimator_gets_dates_large_numbers_and_rare_categories_as_given(frame, write_table):
    frame["day"] = pd.date_range("2020-01-01", periods=ROW_COUNT, freq="11D").strftime("%d/%m/%Y")
    frame["income"] += UNIX_TIME
    frame.loc[:1, "town"] = ["Lima", "Kyiv"]
    contents = read_source(write_table(frame), Classification)
    rows = contents.as_given(contents.splits["train"].source.examples)
    assert rows[:, 1:].tolist() == frame[["income", "town", "day"]].to_numpy().tolist()


def test_a_measurement_named_index_is_an_input_and_an_id_is_not(frame, write_table):
    frame["body_mass_index"] = np.random.default_rng(1).normal(25, 3, ROW_COUNT)
    frame["patient_index"] = np.arange(ROW_COUNT) * 3
    with_repeated_row = pd.concat([frame, frame[:1]])
    for table in frame, with_repeated_row:
        data = helpers.open_dataset(write_table(table))
        names = [column.name for column in data.modality.columns]
        assert names == ["mass", "income", "town", "body_mass_index"]


def test_a_new_category_moves_no_other_row_between_splits(frame, write_table):
    extended = pd.concat([frame, frame[:2].assign(town="Aarhus")])
    before, after = (helpers.open_dataset(write_table(x)).test.rows for x in (frame, extended))
    assert before.tolist() == after[after < ROW_COUNT].tolist()


def test_a_rows_identity_depends_on_its_values_alone(frame, write_table, save_model):
    frame["time"] = UNIX_TIME + np.arange(ROW_COUNT) * 3
    frame["day"] = pd.date_range("2020-01-01", periods=ROW_COUNT)
    frame.loc[3, ["mass", "town"]] = None
    expected = get_identities(write_table(frame))
    assert len(set(expected)) == ROW_COUNT
    respelled = frame.assign(
        income=[f"${value:,}.00" for value in frame.income],
        town=frame.town.str.upper(),
        day=frame.day.dt.strftime("%Y-%m-%dT00:00:00Z"),
    )
    configs = [
        write_table(frame[frame.columns[::-1]].rename(columns=str.upper)),
        write_table(frame, sep=";", decimal=","),
        write_table(frame.astype({"mass": "float32", "income": "float64"}), "parquet"),
        write_table(respelled, "jsonl"),
    ]
    model = kdjax.load(save_model(frame[frame.town == "Rome"])).model
    for config in configs:
        assert get_identities(config) == expected
        split = open_split(config, model.preprocessing.inputs, model.task)
        assert split.identities.tolist() == expected


def test_rows_that_differ_only_in_a_rare_category_or_by_a_second_are_not_copies(frame, write_table):
    frame = frame.assign(mass=1, town="Oslo", income=UNIX_TIME)
    frame.loc[:1, "town"] = ["Lima", "Kyiv"]
    frame.loc[2:3, "income"] = [UNIX_TIME + 1, 0]
    assert len(set(get_identities(write_table(frame)))) == 5


def test_a_saved_model_holds_no_value_of_a_single_row(frame, save_model, caplog):
    frame["surname"] = [f"Unique{row}" if row % 2 else "Smith" for row in range(ROW_COUNT)]
    directory = save_model(frame)
    description = (directory / "model.json").read_text()
    assert "Unique" not in description
    assert json.loads(description)["preprocessing"]["inputs"]["columns"][3]["categories"] == [
        "Smith"
    ]
    model = kdjax.load(directory)
    assert b"Unique" not in to_onnx(model).SerializeToString()
    np.testing.assert_array_equal(model(frame[1:2]), model(frame[1:2].assign(surname=None)))
    assert "Unique1" in caplog.text


@pytest.mark.parametrize("is_object", [False, True])
def test_a_saved_teacher_teaches_on_other_columns_and_categories(
    is_object, frame, write_table, save_model, tmp_path
):
    frame["time"] = UNIX_TIME + np.arange(ROW_COUNT) * 5
    frame["floors"] = np.resize(["1", "2", "many", "none at all"], ROW_COUNT)
    saved = kdjax.load(directory := save_model(frame))
    other = frame[(frame.town != "Oslo") & frame.floors.isin(["1", "2"])][frame.columns[::-1]]
    other = other.assign(extra=1.5, time=other.time + 700).reset_index(drop=True)
    other.loc[:2, "town"] = ["Aarhus", "Aarhus", "Oslo"]
    other.loc[3, "mass"] = None
    data = helpers.open_dataset(write_table(other))
    section = TeacherConfig(**{"model": "object:P"} if is_object else {"weights": str(directory)})
    teacher = open_teacher(section, data, "float32", saved, lambda rows: rows, LossConfig())
    logits = teacher.predictor.logits(data.train.source.examples)
    np.testing.assert_allclose(logits, saved(other), atol=1e-5)

    model_folder.save(teacher.predictor, tmp_path / "copy")
    np.testing.assert_allclose(kdjax.load(tmp_path / "copy")(other), saved(other), atol=1e-5)


def test_a_column_that_the_teacher_cannot_read_is_named(frame, write_table, save_model):
    section = TeacherConfig(weights=str(save_model(frame)))
    tables = {
        "reads the column mass": frame.drop(columns="mass"),
        "reads mass as numbers": frame.assign(mass="heavy"),
    }
    for message, table in tables.items():
        with pytest.raises(KdjaxError, match=message):
            prepare_predictor(section, helpers.open_dataset(write_table(table)), 0, False)
