"""Several devices and several hosts, in real processes."""

import os
import signal
import socket
import subprocess
import sys

import chex
import pytest
import safetensors.numpy

import kdjax
from kdjax.training.checkpoints import Checkpoints
from tests import bucket, helpers
from tests.language import tiny


def test_everything_on_eight_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n0",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/eight_devices",
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiling is most of the time
    result = subprocess.run(
        command, cwd=helpers.ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.fixture
def file(config, tmp_path):
    config["student"] = {"model": "tests.own_code:NormedMLP"}
    config["loss"] = {
        "soft": "dist",
        "preset": "similar",
        "features": [{"student": "hidden", "teacher": "hidden2"}],
    }
    config["train"] = {
        "epochs": 6,
        "batch_size": 24,
        "optimizer": "sgd",
        "learning_rate": 0.0005,
        "augment": {"shift": 2, "views": 2},
    }
    return helpers.saved(config | {"checkpoint_seconds": 0}, tmp_path / "c.yaml")


def start_hosts(file, *overrides, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2]
    return [
        helpers.start(
            "train",
            "--config",
            file,
            "data.memory_gb=0",
            *overrides,
            *cluster,
            "--process-id",
            host,
            JAX_PLATFORMS="cpu",
            **environment,
        )
        for host in range(2)
    ]


def finish_hosts(hosts, code=0):
    results = [helpers.finish(host) for host in hosts]
    assert [result.returncode for result in results] == [code, code], [
        result.stderr for result in results
    ]
    return results


def test_two_hosts_match_one_and_survive_a_kill_and_a_preemption(file, tmp_path):
    kdjax.distill(file, [f"workdir={tmp_path}/one"])
    lead, other = finish_hosts(start_hosts(file, f"workdir={tmp_path}/two"))
    assert "test accuracy" in lead.stdout
    assert "accuracy" not in other.stdout
    chex.assert_trees_all_close(
        helpers.weights(tmp_path / "two"), helpers.weights(tmp_path / "one"), rtol=1e-5, atol=1e-5
    )

    checkpoints, hosts = Checkpoints(tmp_path / "run/checkpoints/student"), start_hosts(file)
    helpers.wait_for(checkpoints.steps, *hosts)
    hosts[1].kill()
    helpers.finish(hosts[1])
    assert helpers.finish(hosts[0]).returncode != 0
    before, hosts = checkpoints.steps(), start_hosts(file)
    helpers.wait_for(lambda: checkpoints.steps() != before, *hosts)
    hosts[1].send_signal(signal.SIGTERM)  # to one host only; both must stop
    finish_hosts(hosts, 128 + signal.SIGTERM)
    assert "Resuming student" in finish_hosts(start_hosts(file))[0].stdout
    chex.assert_trees_all_equal(
        helpers.weights(tmp_path / "run"), helpers.weights(tmp_path / "two")
    )
    assert helpers.untimed(tmp_path / "run") == helpers.untimed(tmp_path / "two")


def test_hosts_refuse_a_batch_that_does_not_divide(file):
    lead, _ = finish_hosts(start_hosts(file, "train.batch_size=25"), 1)
    assert "24 or 26" in lead.stderr


def test_a_run_resumes_on_another_number_of_devices(file, tmp_path):
    kdjax.distill(file, [f"workdir={tmp_path}/one"])
    process = helpers.start("train", "--config", file, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    helpers.wait_for(Checkpoints(tmp_path / "run/checkpoints/student").steps, process)
    process.terminate()
    assert helpers.finish(process).returncode == 128 + signal.SIGTERM
    kdjax.distill(file)
    chex.assert_trees_all_close(
        helpers.weights(tmp_path / "run"), helpers.weights(tmp_path / "one"), rtol=1e-5, atol=1e-5
    )


def test_two_hosts_shard_a_language_model_in_a_bucket_and_survive_a_kill(tmp_path):
    job = tiny.job(tmp_path, checkpoint_seconds=0, baseline=False)
    job["data"]["limit"] = 100
    job["train"] |= {"optimizer": "sgd", "learning_rate": 0.1, "sharding": "fsdp", "epochs": 3}
    job["teacher"] = {"weights": job["teacher"]["weights"], "top_k": 8, "min_accuracy": 0}
    kdjax.distill(file := helpers.saved(job, tmp_path / "c.yaml"), [f"workdir={tmp_path}/one"])
    lead, _ = finish_hosts(start_hosts(file, f"workdir={tmp_path}/two"))
    assert "The student is sharded" in lead.stdout
    assert len([*tmp_path.glob("two/checkpoints/student/*/ocdbt.process_1")]) == 2
    expected = helpers.weights(tmp_path / "two")
    chex.assert_trees_all_close(expected, helpers.weights(tmp_path / "one"), atol=1e-5)

    with bucket.serving() as (files, environment):
        hosts = start_hosts(file, "workdir=gs://bucket/run", **environment)
        helpers.wait_for(lambda: any("commit_success" in name for name in [*files]), *hosts)
        for host in hosts:
            host.kill()
        finish_hosts(hosts, -signal.SIGKILL)
        lead, _ = finish_hosts(start_hosts(file, "workdir=gs://bucket/run", **environment))
        assert "Resuming student" in lead.stdout
        found = safetensors.numpy.load(files["run/student/model.safetensors"][0])
        chex.assert_trees_all_equal(found, expected)
        assert len([name for name in files if "commit_success" in name]) == 2
        assert files["run/metrics.jsonl"][0].count(b"\n") == 3
        given = "gs://bucket/run/student", "--format=huggingface", f"--output={tmp_path}/out"
        assert "Wrote" in helpers.run("export", *given, **environment)
