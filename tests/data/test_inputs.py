"""What a model answers for a row depends on that row and the model alone."""

import numpy as np
import onnxruntime
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import ModelConfig
from kdjax.data.description import describe
from kdjax.formats import model_folder
from kdjax.formats.onnx import to_onnx, write_onnx
from kdjax.formats.pretrained import prepare_predictor
from tests import helpers

RANDOM = np.random.default_rng(0)
FLAGS = RANDOM.integers(2, size=(60, 100))
COUNTS = RANDOM.poisson(0.08, (60, 20, 20))
SMOOTH = RANDOM.uniform(0, 255, (60, 20, 20))
PIXELS = helpers.images(60)


def data(x, **section):
    y = np.arange(len(x)) % 2
    return helpers.dataset(
        {"x_train": x, "y_train": y, "x_test": x[:1], "y_test": y[:1]}, **section
    )


@pytest.fixture
def deployed(tmp_path):
    """A stored and loaded model for inputs like `x`."""

    def deployed(x, model="mlp", **section):
        fresh = prepare_predictor(ModelConfig(model=model), data(x, **section), 0, trains=True)
        model_folder.save(fresh, tmp_path / "model")
        return kdjax.load(tmp_path / "model", trust=model)

    return deployed


@pytest.mark.parametrize("shape", [(100,), (10, 10)])
def test_flags_are_numbers_in_any_type_and_through_onnx(shape, deployed, tmp_path):
    flags = FLAGS.reshape(-1, *shape)
    model = deployed(flags.astype(np.float32))
    assert model.model.preprocessing.inputs.kind == "numbers"
    for dtype in (np.int64, np.uint8, bool):
        np.testing.assert_array_equal(model(flags.astype(dtype)), model(flags * 1.0))
    write_onnx(to_onnx(model), tmp_path / "m.onnx")
    inputs = flags.reshape(-1, *model.model.preprocessing.inputs.shape).astype(np.float32)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": inputs})
    np.testing.assert_allclose(logits, model(flags), atol=1e-5)


def test_vectors_are_numbers_unless_the_config_says_otherwise(config, arrays, tmp_path):
    flat = arrays["x_train"].reshape(-1, 784)
    assert data(flat).modality.kind == "numbers"
    assert "set data.shape" in describe(data(flat))["inputs"]
    assert data(flat, shape=(28, 28)).modality == data(arrays["x_train"]).modality
    with pytest.raises(KdjaxError, match=r"set data\.kind"):  # for which scale are these?
        prepare_predictor(ModelConfig(model="mlp", mean=0, std=1), data(flat), 0, trains=True)


@pytest.mark.parametrize("trained_as", [np.float32, np.int64])
def test_counts_mean_the_same_row_by_row_and_in_any_type(trained_as, deployed):
    assert {1, 2} <= set(COUNTS.max((1, 2)))
    model = deployed(COUNTS.astype(trained_as))
    by_row = np.concatenate([model(row[None] * 1.0) for row in COUNTS])
    np.testing.assert_allclose(by_row, model(COUNTS), atol=1e-5)


@pytest.mark.parametrize("trained_on", [PIXELS, PIXELS / 255, PIXELS * 1.0])
def test_one_bright_pixel_changes_no_other_row(trained_on, deployed):
    model, unit = deployed(trained_on), PIXELS / 255
    unit[0, 0, 0, 0] = 1.6
    np.testing.assert_allclose(model(unit)[1:], model(PIXELS)[1:], atol=1e-5)
    np.testing.assert_allclose(model(unit)[0], model(PIXELS)[0], atol=0.2)
    mixed = np.concatenate([PIXELS[:30] / 255, PIXELS[30:]])
    np.testing.assert_allclose(model(mixed), model(PIXELS), atol=1e-5)


@pytest.mark.parametrize(
    ("trained_on", "given"),
    [
        (SMOOTH, SMOOTH / 255),
        (SMOOTH / 255, SMOOTH),
        (PIXELS / 64 - 2, PIXELS),
        (PIXELS, PIXELS / 64 - 2),
        (PIXELS, PIXELS / 64),
        (PIXELS, PIXELS * np.uint16(16)),
    ],
)
def test_another_scale_is_an_error(trained_on, given, deployed):
    with pytest.raises(KdjaxError, match="row 0 of the input"):
        deployed(trained_on)(given)


def test_a_stated_range_is_kept_with_the_model(deployed):
    deep = PIXELS * np.uint16(16)
    model = deployed(deep, pixel_range=(0, 4080))
    np.testing.assert_allclose(model(deep), model(PIXELS), atol=1e-5)


def test_a_teacher_for_another_kind_of_input_is_refused(deployed, tmp_path):
    deployed(PIXELS / 64 - 2)
    section = ModelConfig(weights=tmp_path / "model")
    with pytest.raises(KdjaxError, match="trained on numbers, and the data was read as pixels"):
        prepare_predictor(section, data(PIXELS), 0, trains=True)
    with pytest.raises(KdjaxError, match="scale it as they were scaled"):
        prepare_predictor(section, data(PIXELS, kind="numbers"), 0, trains=True)


@pytest.mark.parametrize("name", ["TokenNet", "Lookup"])
def test_a_token_beyond_the_vocabulary_is_an_error(name, deployed):
    tokens = RANDOM.integers(50, size=(60, 6))
    model = deployed(tokens, f"tests.own_code:{name}", tokens=True)
    assert np.isfinite(model(np.full((1, 6), 49))).all()
    tokens[7, 3] = 50
    with pytest.raises(KdjaxError, match="no embedding for token ids up to 50"):
        model(tokens)
    with pytest.raises(KdjaxError, match="no embedding"):
        deployed(tokens, f"tests.own_code:{name}", tokens=True)
