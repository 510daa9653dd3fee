"""kdjax never removes or replaces what it did not write, and leaves no litter."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError, cache, export, sweep
from tests import helpers


def test_a_finished_sweep_run_again_keeps_the_users_files(config, tmp_path):
    config["sweep"] = {"grid": {"loss.temperature": [1, 4]}}
    arguments, root = (
        ["--config", str(helpers.saved(config, tmp_path / "c.yaml"))],
        tmp_path / "run",
    )
    assert sweep.main(arguments) == 0
    best = (root / "best.yaml").read_text()
    mine = {root / name: "mine" for name in ("student/model.onnx", "ranking.csv", "report.html")}
    mine |= {
        root / name: f"{(root / name).read_text()}# mine" for name in ("best.yaml", "config.yaml")
    }
    for path, text in mine.items():
        path.write_text(text)
    (root / "student/model.safetensors").unlink()  # so that the model is put there again
    for _ in range(2):
        assert sweep.main(arguments) == 0
        assert {path: path.read_text() for path in mine} == mine
    assert [path.read_text() for path in root.glob("best.new*")] == [best]
    assert kdjax.load(root / "student").class_names


def test_a_stage_that_is_stored_again_keeps_the_files_beside_it(config, tmp_path):
    kdjax.distill(config)
    run = tmp_path / "run"
    notes = [run / "student/notes.txt", run / "tensorboard/student/notes.txt"]
    for file in [*notes, abandoned := run / ".0123456789ab.partial.json"]:
        file.write_text("mine")
    (run / "summary.json").unlink()
    kdjax.distill(config)
    assert [file.read_text() for file in notes] == ["mine", "mine"]
    assert not abandoned.exists()


def test_editing_the_runs_own_config_is_a_change_too(config, tmp_path):
    kdjax.distill(config)
    file = tmp_path / "run/config.yaml"
    file.write_text(file.read_text().replace("temperature: 4.0", "temperature: 2.0"))
    with pytest.raises(KdjaxError, match=r"temperature was 4\.0 and is now 2\.0"):
        kdjax.distill(file)


@pytest.mark.parametrize("key", ["workdir", "data.source", "teacher.weights"])
def test_a_url_is_not_taken_for_a_local_folder(key, config, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KdjaxError, match="s3://bucket/run is not a local path"):
        kdjax.distill(config, [f"{key}=s3://bucket/run"])
    assert export.main([str(teacher), "--format", "onnx", "--output", "s3://bucket/m.onnx"]) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("most_bytes", [0, 3000, 30_000])
def test_a_full_disk_gives_one_line_and_no_litter(most_bytes, config, tmp_path):
    file = helpers.saved(config, tmp_path / "c.yaml")
    process = helpers.start("train", "--config", file, KDJAX_CACHE=str(tmp_path / "cache"))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    (line,) = helpers.finish(process).stderr.splitlines()
    assert line.startswith("error: ")
    assert "room" in line
    assert not [*tmp_path.rglob("*partial*"), *tmp_path.rglob("*tmp*")]


def test_a_cache_that_cannot_be_written_is_named(config, teacher, digits, tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(digits / "cache"))  # permissions would not stop root
    with pytest.raises(KdjaxError, match="set KDJAX_CACHE"):
        kdjax.distill(config)
    assert "test_accuracy" in helpers.run("evaluate", teacher, "--data", digits)


def test_what_a_kill_leaves_in_the_cache_goes_and_all_else_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("KDJAX_CACHE_GB", "0")
    code = "import os; from kdjax import cache; "
    code += "cache.write('a' * 32, (1,), int, (os.kill(os.getpid(), 9) for _ in [0]))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    arrays = tmp_path / "arrays"
    assert list(arrays.glob("*partial.npy"))
    np.save(arrays / "mine.npy", np.zeros(9))

    def slowly():  # another entry is written, and the folder cleaned, meanwhile
        yield np.ones(1)
        cache.write("b" * 32, (1,), int, [np.ones(1)])
        yield np.ones(1)

    assert cache.write("c" * 32, (2,), int, slowly()).tolist() == [1, 1]
    assert {file.stem[:4] for file in arrays.iterdir()} == {"mine", "bbbb", "cccc"}


def test_two_writers_of_one_entry_make_one_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path))
    started, second = threading.Event(), []

    def blocks(value):
        started.set()
        time.sleep(0.3)
        second.append(value == 2)
        yield np.full(1, value)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.write, "a" * 32, (1,), int, blocks(1))
        started.wait()
        assert cache.write("a" * 32, (1,), int, blocks(2)) == first.result() == [1]
    assert second == [False]


def test_no_file_is_renamed_while_it_is_open_or_mapped(config, tmp_path, monkeypatch):
    """Windows would refuse."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("only Linux lists a process's files")
    replace, renamed = os.replace, []

    def checked(source, target):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        assert str(source) not in f"{held}{Path('/proc/self/maps').read_text()}"
        renamed.append(Path(target).parent.name)
        replace(source, target)

    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "replace", checked)
    kdjax.distill(config)
    assert "arrays" in renamed


def test_a_checkpoint_is_not_begun_on_a_disk_that_cannot_hold_it(config, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage._replace(free=9) if "checkpoints" in str(path) else usage,
    )
    with pytest.raises(KdjaxError, match="the disk is full"):
        kdjax.distill(config)
