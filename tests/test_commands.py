import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import kdjax
from tests import bucket, helpers


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True
    )


def command_without(module, *arguments):
    hide = f"import sys; sys.modules['{module}'] = None"
    return python(f"{hide}; from kdjax.__main__ import main; sys.exit(main())", *arguments)


def test_importing_the_losses_has_no_side_effects():
    code = """
import sys, jax
before = dict(jax.config.values)
from kdjax import distillation_loss, dkd_loss, rkd_loss, linear_distillation_loss
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
assert not {"torch", "tensorflow", "tensorflow_datasets", "matplotlib", "flax"} & set(sys.modules)
"""
    assert python(code).stderr == ""


@pytest.mark.parametrize(
    "arguments",
    [
        [command, "--help"]
        for command in ("train", "sweep", "compare", "evaluate", "predict", "export")
    ]
    + [
        ["train", "--config", "mnist", "loss.alpha=1"],
        ["sweep", "--config", "mnist", "--grid", "loss.temperature=0"],
    ],
)
def test_help_and_config_errors_do_not_wait_for_jax(arguments):
    result = command_without("jax", *arguments)
    if "--help" in arguments:
        assert (result.returncode, result.stdout.split()[:3]) == (
            0,
            ["usage:", "kdjax", arguments[0]],
        )
    else:
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def test_a_student_folder_stands_alone(config, digits, arrays, tmp_path):
    accuracy = kdjax.distill(config)["student"]["test_accuracy"]
    model = shutil.move(tmp_path / "run/student", tmp_path / "我的 model")
    shutil.rmtree(tmp_path / "run")
    helpers.write_images(tmp_path / "images", arrays["x_test"], arrays["y_test"])
    for source, key in (digits, "test_accuracy"), ("images", "accuracy"):
        scored = json.loads(helpers.run("evaluate", model, "--data", source, cwd=tmp_path))
        assert (scored[key], scored["examples"]) == (accuracy, 301)

    lines = sorted(
        map(json.loads, helpers.run("predict", model, tmp_path / "images").splitlines()),
        key=lambda line: line["file"][-9:],
    )
    helpers.run("export", model, "--format", "onnx", "--output", tmp_path / "m.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"inputs": arrays["x_test"][..., None]}
    )
    assert [int(line["class"]) for line in lines] == logits.argmax(-1).tolist()
    np.testing.assert_allclose(
        [line["probability"] for line in lines],
        torch.tensor(logits).softmax(-1).amax(-1),
        atol=1e-5,
    )

    helpers.run("export", model, "--format", "torch", "--output", tmp_path / "m.pt")
    assert torch.load(tmp_path / "m.pt", weights_only=True)["fc1.weight"].shape == (16, 784)
    again = helpers.finish(
        helpers.start("export", model, "--format", "onnx", "--output", tmp_path / "m.pt")
    )
    assert "exists already" in again.stderr


def test_evaluate_refuses_an_empty_source(teacher):
    result = helpers.finish(helpers.start("evaluate", teacher, "--data", ""))
    assert result.stderr.startswith("error: --data is empty")


def test_predict_prints_json_for_any_file_name_in_any_locale(teacher, arrays, tmp_path):
    names = ["猫", os.fsdecode(b"caf\xe9")]
    helpers.write_images(tmp_path, arrays["x_test"][:2], [0, 1], names)
    output = helpers.run("predict", teacher, tmp_path, PYTHONIOENCODING="cp1252")
    assert {Path(json.loads(line)["file"]).parent.name for line in output.splitlines()} == {*names}


@pytest.mark.parametrize("extra", ["torch", "onnx"])
def test_a_missing_extra_gives_the_command_that_installs_it(extra, teacher, tmp_path):
    result = command_without(
        extra, "export", teacher, "--format", extra, "--output", tmp_path / "m"
    )
    assert (result.returncode, f"pip install {extra}" in result.stderr) == (1, True)


def test_oversized_input_is_refused_under_a_memory_cap(tmp_path):
    aliases = "a0: &a0 [0]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15)
    )
    (tmp_path / "aliases.yaml").write_text(aliases)
    with (tmp_path / "huge.yaml").open("wb") as huge:
        huge.truncate(2**33)
    values = ",".join(map(str, range(1, 500)))
    grids = [
        f"--grid={key}={values}"
        for key in ("loss.temperature", "train.epochs", "train.batch_size", "seed")
    ]
    for arguments in ([tmp_path / "aliases.yaml"], [tmp_path / "huge.yaml"], ["mnist", *grids]):
        process = helpers.start("sweep", "--config", *arguments)
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**29, 2**29))
        errors = helpers.finish(process).stderr
        assert (errors.startswith("error: "), "limit of" in errors) == (True, True)


def test_a_huge_image_and_archive_are_refused_without_being_unpacked(teacher, tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "huge.png")
    with (
        zipfile.ZipFile(tmp_path / "huge.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("x_test.npy", "w", force_zip64=True) as member,
    ):
        np.save(member, np.broadcast_to(np.uint8(0), (2_000_000, 28, 28)))
    for command, *arguments in (["predict", "huge.png"], ["evaluate", "--data", "huge.npz"]):
        process = helpers.start(
            command, teacher, *arguments, cwd=tmp_path, OPENBLAS_NUM_THREADS="1"
        )
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**30, 2**30))
        errors = helpers.finish(process).stderr.splitlines()
        assert (len(errors), "limit of" in errors[0]) == (1, True)


def test_a_second_run_compiles_nothing(config, tmp_path):
    file, cache = helpers.saved(config, tmp_path / "c.yaml"), tmp_path / "cache"
    helpers.run("train", "--config", file, KDJAX_CACHE=str(cache))
    compiled = set(cache.glob("compiled/*"))
    helpers.run("train", "--config", file, f"workdir={tmp_path}/again", KDJAX_CACHE=str(cache))
    assert set(cache.glob("compiled/*")) == compiled != set()


def test_a_bucket_that_refuses_gives_one_line():
    with bucket.serving() as (_, environment):
        given = "--config", "digits", "workdir=gs://unpaid/run"
        errors = helpers.finish(helpers.start("train", *given, **environment)).stderr
    assert errors.startswith("error: cannot reach gs://unpaid/run (Billing is off")


def test_predict_stops_quietly_when_its_reader_does(teacher, arrays, tmp_path):
    helpers.write_images(tmp_path, arrays["x_test"][:2], [0, 1])
    with helpers.start("predict", teacher, tmp_path) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
