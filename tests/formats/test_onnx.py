import collections
import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.data.images.pixels import Pixels
from kdjax.data.preprocessing import Preprocessing
from kdjax.formats import int8
from kdjax.formats.onnx import to_onnx, write_onnx
from kdjax.formats.onnx_runtime import open_session
from kdjax.models.model import build_model
from kdjax.models.predictor import Predictor
from kdjax.runs import exporting
from kdjax.tasks.classification import Classification
from tests import helpers, own_code


def assert_exports(classifier, inputs, path):
    write_onnx(to_onnx(classifier), path)
    session, expected = onnxruntime.InferenceSession(path), classifier(inputs)
    for count in (1, len(inputs)):
        (logits,) = session.run(["logits"], {"inputs": inputs[:count]})
        np.testing.assert_allclose(logits, expected[:count], atol=1e-4, rtol=1e-4)
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
        == classifier.class_names
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mlp", {"dropout": 0.5}),
        ("resnet8", {"shortcut": "pad"}),
        ("wrn_10_2", {}),
        ("resnet18", {"stem": "imagenet"}),
        ("mobilenet_v2", {}),
        ("mobilenet_v3_small", {"width": 0.5}),
        ("efficientnet_b0", {"width": 0.25}),
        ("convnext_tiny", {}),
        ("vit", {"depth": 2, "width": 24, "patch": 8, "reads": "two_tokens"}),
        ("vit", {"depth": 1, "width": 24, "patch": 8, "reads": "class_and_mean", "epsilon": 0.1}),
        ("tests.own_code:NnxNet", {"dropout": 0.5}),
        ("tests.own_code:LinenNet", {"dropout": 0.5}),
    ],
)
def test_images_with_resizing_and_grey_to_colour(name, options, tmp_path):
    spec = Pixels(shape=(10, 12, 1))
    steps = Preprocessing(
        inputs=spec, shape=(32, 32, 3), mean=(0.1, 0.5, 0.7), std=(0.3,), interpolation="bicubic"
    )
    model = build_model(name, options, steps, Classification(("a", "b", "猫")))
    classifier = Predictor(model, model.module.init(0))
    assert_exports(classifier, helpers.images(4, spec.shape), tmp_path / "m.onnx")


def test_tokens(tmp_path):
    classifier = helpers.predictor("tests.own_code:TokenNet", (6,), kind="tokens")
    assert_exports(classifier, (helpers.images(4, (6,)) % 50).astype(np.int32), tmp_path / "m.onnx")


def test_what_cannot_be_translated_is_named():
    with pytest.raises(KdjaxError, match="as it uses sort"):
        to_onnx(helpers.predictor("tests.own_code:Sorting"))


@pytest.mark.parametrize("how", own_code.INDEXING)
def test_ordinary_indexing(how, tmp_path):
    assert_exports(
        helpers.predictor("tests.own_code:Indexing", how=how),
        helpers.images(4),
        tmp_path / "m.onnx",
    )


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v3_small", "resnet8"])
def test_norms_are_folded_and_channels_move_once(name):
    graph = to_onnx(helpers.predictor(name, (32, 32, 3))).graph
    kinds = collections.Counter(node.op_type for node in graph.node)
    assert kinds["Transpose"] <= 2 and not {"Max", "Min", "Expand"} & kinds.keys()
    assert all(len(node.input) == 3 for node in graph.node if node.op_type == "Conv")  # a bias


@pytest.mark.parametrize("student", [{"model": "resnet14"}, {"model": "mlp"}], ids=str)
def test_int8_is_a_third_of_the_size_and_as_good(student, config, digits, arrays, tmp_path):
    run = kdjax.distill(config, student=student, train=config["train"] | {"epochs": 4})
    arguments = tmp_path / "run/student", "--format", "onnx", "--output"
    helpers.run("export", *arguments, tmp_path / "float.onnx")
    shown = helpers.run("export", *arguments, tmp_path / "int8.onnx", "--int8", "--data", digits)
    assert (tmp_path / "int8.onnx").stat().st_size < (tmp_path / "float.onnx").stat().st_size / 3
    session = onnxruntime.InferenceSession(tmp_path / "int8.onnx")
    (logits,) = session.run(None, {"inputs": arrays["x_test"][..., None]})
    accuracy, before = (
        np.mean(logits.argmax(1) == arrays["y_test"]),
        run["student"]["test_accuracy"],
    )
    assert accuracy > before - 0.02 and f"{accuracy:.2%}" in shown and f"{before:.2%}" in shown
    assert "class_names" in session.get_modelmeta().custom_metadata_map


def quantize_graph(graph, examples):
    """Returns the first int8 form, whatever its error."""
    return int8.quantized(graph, examples, lambda x: {"inputs": x}, tolerance=1e9)


def count_optimized_operators(graph, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    open_session(graph, options)
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def make_convolutions(weight, group_count):
    """Returns a graph of an identity convolution, which stays in float, and one with `weight`."""
    channel_count = weight.shape[1] * group_count
    constants = {
        "identity": np.eye(channel_count)[:, :, None, None],
        "weight": weight,
        "bias": np.zeros(len(weight)),
    }
    nodes = [
        onnx.helper.make_node("Conv", ["inputs", "identity"], ["x"], "first"),
        onnx.helper.make_node("Conv", ["x", "weight", "bias"], ["y"], "second", group=group_count),
        onnx.helper.make_node("Flatten", ["y"], ["logits"], "flatten"),
    ]
    input_shape = ["batch", channel_count, 3, 3]
    graph = onnx.helper.make_graph(
        nodes,
        "convolutions",
        [onnx.helper.make_tensor_value_info("inputs", onnx.TensorProto.FLOAT, input_shape)],
        [onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(np.float32(x), name) for name, x in constants.items()],
    )
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )


def run_graph(graph, inputs):
    return open_session(graph).run(None, {"inputs": inputs})[0]


@pytest.mark.parametrize(
    ("output_count", "input_count", "group_count"),
    [(16, 16, 1), (16, 8, 2), (32, 1, 16), (32, 1, 32), (5, 1, 5)],
)
def test_int8_products_do_not_saturate(output_count, input_count, group_count):
    graph = make_convolutions(np.ones((output_count, input_count, 3, 3)), group_count)
    inputs = np.ones((4, input_count * group_count, 3, 3), np.float32)
    inputs[2:] = 0
    quantized = quantize_graph(graph, inputs)
    np.testing.assert_allclose(run_graph(quantized, inputs[:2]), 9 * input_count, rtol=0.01)
    # A CPU with VNNI does not saturate, so the weights' range is checked too.
    (weight,) = (x for x in quantized.graph.initializer if x.name == "weight_quantized")
    is_depthwise = output_count == group_count
    assert onnx.numpy_helper.to_array(weight).max() == (127 if is_depthwise else 64)


def test_int8_biases_cancel_the_mean_rounding_error():
    weight = np.full((4, 16, 3, 3), 0.005)  # rounds to 0
    weight[:, 0, 0, 0] = 1
    graph = make_convolutions(weight, 1)
    inputs = np.random.default_rng(0).random((64, 16, 3, 3), np.float32)
    errors = run_graph(quantize_graph(graph, inputs), inputs) - run_graph(graph, inputs)
    assert abs(errors.mean()) < 0.02  # 0.36 without the correction


def test_an_int8_mobilenet_runs_integer_convolutions(tmp_path):
    graph = to_onnx(helpers.predictor("mobilenet_v2", (32, 32, 3), width=0.25))
    quantized = quantize_graph(graph, helpers.images(4, (32, 32, 3)))
    counts = count_optimized_operators(quantized, tmp_path / "optimized.onnx")
    assert counts["QLinearConv"] == 51
    assert counts["QuantizeLinear"] == 1  # activations stay integers from there on


def test_an_int8_transformer_runs_integer_products_of_seven_bit_weights(tmp_path):
    graph = to_onnx(helpers.predictor("vit", (32, 32, 3), depth=2, width=24, patch=8))
    quantized = quantize_graph(graph, helpers.images(4, (32, 32, 3)))
    initializers = {x.name: onnx.numpy_helper.to_array(x) for x in quantized.graph.initializer}
    products = [node for node in quantized.graph.node if node.op_type == "MatMulInteger"]
    assert len(products) >= 9
    assert {np.abs(initializers[node.input[1]]).max() for node in products} == {64}
    counts = count_optimized_operators(quantized, tmp_path / "optimized.onnx")
    assert counts["DynamicQuantizeMatMul"] == len(products)


def test_int8_is_scored_on_a_sample_of_a_large_test_split(
    teacher, digits, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(exporting, "MAX_SCORED_EXAMPLES", 50)
    exporting.export(teacher, "onnx", tmp_path / "int8.onnx", None, str(digits))
    output = capsys.readouterr().out
    assert "on 50 of 301" in output
    assert all(float(score) % 2 == 0 for score in re.findall(r"([\d.]+)%", output))
