import functools
import zipfile

import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.sources import open_split
from kdjax.tasks.classification import Classification
from tests import helpers
from tests.helpers import open_dataset

demo = functools.partial(DataConfig, source="demo")
WORDS = np.array([f"class {letter}" for letter in "abcdefghij"])
INPUT_FORMS = {
    "a channel axis": lambda x: x[..., None],
    "channels first": lambda x: x[:, None],
    "int64": lambda x: x.astype(np.int64),
    "0 to 1": lambda x: x / 255,
    "0 to 1 in float16": lambda x: (x / 255).astype(np.float16),
    "0 to 255": lambda x: x.astype(np.float32),
    "Fortran order": np.asfortranarray,
    "flattened": lambda x: x.reshape(len(x), -1),
    "flattened 0 to 1": lambda x: x.reshape(len(x), -1) / np.float32(255),
}
LABEL_FORMS = {
    "one-hot": lambda y: np.eye(10)[y],
    "column": lambda y: y[:, None],
    "floats": lambda y: y.astype(np.float32),
    "from 1": lambda y: y + 1,
    "strings": lambda y: WORDS[y],
    "bytes": lambda y: WORDS.astype("S")[y],
}


def changed(arrays, letter, change):
    return {name: change(array) if name[0] == letter else array for name, array in arrays.items()}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_inputs_as_people_save_them(form, arrays, teacher):
    clean = helpers.dataset(arrays)
    found = helpers.dataset(
        changed(arrays, "x", INPUT_FORMS[form]), kind="pixels" if "flat" in form else None
    )
    assert found.train.source.examples.tobytes() == clean.train.source.examples.tobytes()
    assert found.statistics == clean.statistics
    assert (found.modality.kind, found.modality.shape) == (
        "pixels",
        (784,) if "flat" in form else (28, 28, 1),
    )
    model = kdjax.load(teacher)
    np.testing.assert_array_equal(
        model(INPUT_FORMS[form](arrays["x_test"])), model(arrays["x_test"])
    )


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_labels_as_people_save_them(form, arrays):
    found = helpers.dataset(changed(arrays, "y", LABEL_FORMS[form]))
    np.testing.assert_array_equal(found.test.labels, arrays["y_test"])
    assert len(found.task.names) == 10
    assert found.task.names[0] == {"from 1": "1", "strings": "class a", "bytes": "class a"}.get(
        form, "0"
    )


@pytest.mark.parametrize("saved", [WORDS, np.char.encode(np.char.add(WORDS, "猫"), "utf-8")])
def test_labels_follow_their_saved_names_into_another_order(saved, arrays, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays, class_names=saved)
    config, y = DataConfig(source=tmp_path / "d.npz"), arrays["y_test"]
    data = open_dataset(config)
    backwards, numbers = data.task.names[::-1], tuple("0123456789")
    reordered = open_dataset(config.model_copy(update={"classes": backwards}))
    np.testing.assert_array_equal(data.test.labels, y)
    np.testing.assert_array_equal(reordered.test.labels, 9 - y)
    np.testing.assert_array_equal(
        open_split(config, data.modality, Classification(backwards)).labels, 9 - y
    )
    np.testing.assert_array_equal(
        open_split(config, data.modality, Classification(numbers)).labels, y
    )
    with pytest.raises(KdjaxError, match="outside the 10 classes"):
        open_split(config, data.modality, Classification(tuple("klmnopqrst")))


def test_integer_masks_mean_the_same_as_floats(arrays):
    masks = changed(arrays, "x", lambda x: (x > 127).astype(np.uint8))
    data = helpers.dataset(masks)
    assert data.modality.is_image
    np.testing.assert_array_equal(
        data.modality.conform(masks["x_test"] * 1.0, "x"), data.test.source.examples
    )


@pytest.mark.parametrize("planar", [False, True])
def test_colour_images_flattened_either_way(planar, shared):
    arrays = {name: array[:500] for name, array in np.load(shared / "cifar10-sample.npz").items()}
    flat = changed(arrays, "x", lambda x: (np.moveaxis(x, -1, 1) if planar else x).reshape(500, -1))
    found = helpers.dataset(flat, shape=(32, 32, 3), classes=10)
    np.testing.assert_array_equal(found.train.source.examples, arrays["x_train"])


def with_row(array, row, value):
    array = array.astype(np.float64)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x_train", lambda x: with_row(x, 5, np.nan), "x_train has NaN or infinity in row 5"),
        ("y_train", lambda y: with_row(y, 5, np.nan), "y_train row 5 has label nan"),
        ("y_train", lambda y: with_row(y, 6, 255), "y_train row 6 has label 255, outside"),
        ("y_train", lambda y: with_row(y, 6, -1), "y_train row 6 has label -1, outside"),
        (
            "y_test",
            lambda y: with_row(y, 7, 10),
            "y_test row 7 has label 10, outside the 10 classes",
        ),
        ("y_train", lambda y: with_row(np.eye(10)[y], 2, 0.1), "row 2 .* not one-hot"),
        ("y_train", lambda y: y[1:], "x_train has 603 rows and y_train has 602"),
        ("x_test", lambda x: x[:0], "x_test is empty"),
        ("x_test", lambda x: x[:, 1:], r"x_test has shape \(301, 27, 28\)"),
        ("x_test", lambda x: x / 128 - 1, "without normalising"),
        ("y_train", lambda y: WORDS.astype(object)[y], "save it with numpy.savez"),
    ],
)
def test_arrays_that_are_refused(name, change, message, arrays, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays | {name: change(arrays[name])})
    with pytest.raises(KdjaxError, match=message):
        open_dataset(DataConfig(source=tmp_path / "d.npz"))


def test_four_classes_and_a_label_of_four(arrays):
    with pytest.raises(KdjaxError, match=r"y_train row \d+ has label 4, outside the 4 classes"):
        helpers.dataset(changed(arrays, "y", lambda y: y % 5), classes=4)


def test_a_table_is_standardised_by_column(arrays):
    table = changed(arrays, "x", lambda x: x[:, 14, 13:16] * [1, -100, 0] + [0, 0, 7])
    found = helpers.dataset(table)
    assert found.modality.kind == "numbers"
    np.testing.assert_allclose(
        found.statistics, [table["x_train"].mean(0), [*table["x_train"].std(0)[:2], 1]], rtol=1e-6
    )


def test_a_time_series_is_not_taken_for_pixels(arrays):
    series = changed(arrays, "x", lambda x: np.sqrt(x[:, 10:20, 12:15] + 0.5))
    spec = helpers.dataset(series).modality
    assert (spec.kind, spec.shape) == ("numbers", (10, 3))


def test_validation_is_seeded_balanced_and_apart():
    first, again, other = (open_dataset(demo(validation=400, seed=seed)) for seed in (0, 0, 1))
    assert np.bincount(first.validation.labels).tolist() == [40] * 10
    assert sorted([*first.train.rows, *first.validation.rows]) == list(range(4000))
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_an_archive_that_expands_wildly_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x_train.npy", b"0")
        archive.filelist[0].file_size = 2**31
    with pytest.raises(KdjaxError, match=r"unpacks to 2\.0 GB, over the limit"):
        open_dataset(DataConfig(source=tmp_path / "d.npz"))
