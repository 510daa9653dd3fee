import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import chex

import kdjax
from tests import bucket, helpers


def test_prepare_with_real_tfds_then_train_and_stream_with_no_network(
    config, digits, arrays, tmp_path
):
    config["data"]["source"] = "tfds:tiny_digits"
    file, environment = (
        helpers.saved(config, tmp_path / "c.yaml"),
        {"TFDS_DATA_DIR": str(tmp_path / "tfds")},
    )
    command = [sys.executable, "-m", "tests.data.tiny_tfds", digits, "--config", file]

    def run(*more):
        given = {"env": os.environ | environment, "cwd": helpers.ROOT}
        return subprocess.run([*command, *more], **given, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:  # one prepares the set, and the other waits for it
        rival, result = pool.submit(run, "--dry-run"), run()
    assert rival.result().returncode == 0, rival.result().stderr
    assert (rival.result().stdout + result.stdout).count("preparing tfds:") == 1
    assert result.returncode == 0, result.stderr
    assert "tried the network" not in result.stderr
    assert "301 labelled and 203 unlabelled examples" in result.stdout
    assert "99 examples, from val" in result.stdout

    # The teacher scores on these records as it does on the arrays that they were made from.
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    predictions = kdjax.load(config["teacher"]["weights"])(arrays["x_test"]).argmax(-1)
    assert (
        summary["teacher"]["test_accuracy"] == sum((predictions == arrays["y_test"]).tolist()) / 301
    )

    # A prepared set needs neither its builder's code nor TensorFlow.
    (tmp_path / "hidden/tensorflow").mkdir(parents=True)
    (tmp_path / "hidden/tensorflow/__init__.py").write_text("raise ImportError('not installed')")
    environment["PYTHONPATH"] = str(tmp_path / "hidden")
    helpers.run(
        "train", "--config", file, f"workdir={tmp_path}/streamed", "data.memory_gb=0", **environment
    )
    chex.assert_trees_all_equal(
        helpers.weights(tmp_path / "streamed"), helpers.weights(tmp_path / "run")
    )
    with bucket.serving() as (files, local):
        for path in (tmp_path / "tfds").glob("*/*/*"):
            files[path.relative_to(tmp_path).as_posix()] = path.read_bytes(), "1"
        local |= environment | {"TFDS_DATA_DIR": "gs://bucket/tfds"}
        scored = helpers.run(
            "evaluate", tmp_path / "run/student", "--data", "tfds:tiny_digits", **local
        )
    assert json.loads(scored)["test_accuracy"] == summary["student"]["test_accuracy"]

    # With no test split, it is left with nothing that the model was not trained on.
    info = tmp_path / "tfds/tiny_digits/1.0.0/dataset_info.json"
    described = json.loads(info.read_text())
    described["splits"] = [split for split in described["splits"] if split["name"] == "train"]
    info.write_text(json.dumps(described))
    process = helpers.start(
        "evaluate", tmp_path / "run/student", "--data", "tfds:tiny_digits", **environment
    )
    assert "trained on all of train" in helpers.finish(process).stderr
