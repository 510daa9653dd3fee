import csv

import jax
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.config.loading import override
from kdjax.config.training import TrainConfig
from kdjax.models import adapters
from kdjax.reporting import ranking
from kdjax.runs.sweep import sweep
from kdjax.tasks.display import Metric
from tests import helpers


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [  # as timm counts them, for 1,000 classes
        ("mobilenet_v2", {"width": 0.5}, 1_968_680),
        ("mobilenetv2_140", {}, 6_108_776),
        ("mobilenet_v3_small", {}, 2_542_856),
        ("mobilenetv3_small_050", {}, 1_593_224),
        ("mobilenet_v3_large", {}, 5_483_032),
        ("efficientnet_b0", {}, 5_288_548),
        ("efficientnet_b3", {}, 12_233_232),
        ("deit_tiny_distilled_patch16_224", {}, 5_910_800),
    ],
)
def test_each_size_is_the_published_one(name, options, parameters):
    assert helpers.predictor(name, (96, 96, 3), 1000, **options).model.parameters == parameters


def test_mobile_features_have_a_resnets_sizes():
    def sides(name):
        shapes = helpers.predictor(name, (96, 96, 3)).model.output_shapes[1]
        return [shapes[f"layer{number}"][0] for number in (1, 2, 3, 4)]

    assert sides("mobilenet_v3_small") == sides("efficientnet_b0") == sides("resnet18")


def test_a_transformer_learns_from_a_cnns_maps_and_is_saved(config, arrays, tmp_path):
    teacher = {"model": "resnet8", "train": {"epochs": 4, "batch_size": 32, "learning_rate": 1e-2}}
    student = {"model": "vit", "options": {"depth": 1, "width": 48, "patch": 7, "grid": 4}}
    loss = {"preset": "similar", "features": [{"student": "layer1", "teacher": "layer2"}]}
    summary = kdjax.distill(config, ["train.epochs=8"], teacher=teacher, student=student, loss=loss)
    first, *_, last = helpers.rows(config["workdir"], "student")
    assert (
        last["feature_loss"] < first["feature_loss"] and summary["student"]["test_accuracy"] > 0.3
    )
    found = kdjax.load(tmp_path / "run/student")(arrays["x_test"]).argmax(1) == arrays["y_test"]
    assert np.mean(found) == pytest.approx(summary["student"]["test_accuracy"])
    with pytest.raises(KdjaxError, match="would not line up"):
        kdjax.distill(
            config,
            ["train.augment={shift: 1, student_only: true}"],
            teacher=teacher,
            student=student,
            loss=loss,
        )


def test_tokens_teach_a_map_without_their_prefix():
    tokens = np.arange(2 * 11 * 5.0).reshape(2, 11, 5)
    shape = adapters.as_map(tokens.shape[1:], (6, 6, 8))
    np.testing.assert_array_equal(
        adapters.in_shape(jax.numpy.array(tokens), shape)[:, 1, 0], tokens[:, 2 + 3]
    )
    assert shape == (3, 3, 5) and adapters.as_map((11, 5), (8,)) == (11, 5)


def test_automatic_epochs_follow_the_data_and_the_run_can_be_repeated(config):
    assert [TrainConfig(epochs="auto").epochs_for(n) for n in (50, 4000, 10**6)] == [40, 16, 2]
    for _ in range(2):
        assert kdjax.distill(config, ["train.epochs=auto"])["student"]["epochs"] == 40
    with pytest.raises(KdjaxError, match="was auto and is now 3"):
        kdjax.distill(config, ["train.epochs=3"])
    with pytest.raises(KdjaxError, match="at least 1, or auto"):
        kdjax.distill(config, ["train.epochs=0"])


def test_a_sweep_over_students_shows_their_costs(config, tmp_path, capsys):
    sweep(override(config, [("sweep.grid", {"student.options.hidden": [[2], [32]]})]))
    with (tmp_path / "run/ranking.csv").open() as file:
        rows = {row["member"]: row for row in csv.DictReader(file)}
    assert (rows["1"]["parameters"], rows["2"]["parameters"]) == ("1600", "25450")
    assert float(rows["1"]["latency_ms"]) > 0
    for text in capsys.readouterr().out, (tmp_path / "run/report.html").read_text():
        assert "with 25,450 parameters" in text


def test_the_smallest_within_a_point_goes_by_validation():
    scores = {900: 0.95, 500: 0.945, 300: 0.94, 100: 0.939}
    entries = [
        ranking.Entry(str(n), {}, False, "finished", [x], [1 - x], n) for n, x in scores.items()
    ]
    assert ranking.smallest_near_best(entries, Metric("accuracy")).name == "300"
