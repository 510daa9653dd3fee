import asyncio
import resource
import shutil
import signal

import chex
import orbax.checkpoint as ocp
import pytest

import kdjax
from experiments import kill_and_resume
from kdjax import KdjaxError
from kdjax.training.checkpoints import Checkpoints
from tests import helpers


def assert_same(workdir, other):
    chex.assert_trees_all_equal(helpers.weights(workdir), helpers.weights(other))
    assert helpers.untimed(workdir) == helpers.untimed(other)


def unfinish(run):
    """Leaves a finished run as it was before its student was stored; returns its checkpoints."""
    (run / "summary.json").unlink()
    shutil.rmtree(run / "student")
    checkpoints = Checkpoints(run / "checkpoints/student")
    return [checkpoints.folder / str(step) for step in checkpoints.steps()]


def test_sigkill_at_random_moments(tmp_path):
    fell, _ = kill_and_resume.experiment(tmp_path / "runs", kills=4)
    assert len(fell) == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(number, config, tmp_path):
    config["train"] |= {"epochs": 150, "augment": {"shift": 1}}
    file, run = helpers.saved(config, tmp_path / "c.yaml"), tmp_path / "run"
    process = helpers.start("train", "--config", file)
    helpers.wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text(), process
    )
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(KdjaxError, match="another process"):
        kdjax.distill(file)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    stopped = helpers.finish(process)
    assert (stopped.returncode, "run the same command" in stopped.stderr) == (128 + number, True)
    assert Checkpoints(run / "checkpoints/student").steps() == [helpers.rows(run)[-1]["step"]]

    kdjax.distill(file)
    kdjax.distill(file, [f"workdir={tmp_path}/whole"])
    assert_same(run, tmp_path / "whole")


@pytest.mark.parametrize("damage", ["cut short", "one bit", "emptied"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, config, tmp_path, capsys):
    kdjax.distill(config, ["checkpoint_seconds=0"])
    run = tmp_path / "run"
    shutil.copytree(run, tmp_path / "whole")
    newest, _ = unfinish(run)
    file = max(
        (path for path in newest.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data if damage == "one bit" else data[:100])
    if damage == "emptied":
        shutil.rmtree(newest)
        newest.mkdir()
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"stage": "stud')

    kdjax.distill(config)
    output = capsys.readouterr().out
    assert "38 is damaged" in output
    assert "Resuming student after step 19" in output
    assert_same(run, tmp_path / "whole")


def test_a_newer_checkpoint_is_refused_and_kept(config, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("kdjax.training.checkpoints.FORMAT_VERSION", 99)
        kdjax.distill(config)
    (newest,) = unfinish(tmp_path / "run")
    with pytest.raises(KdjaxError, match=r"format version 99 .* upgrade kdjax"):
        kdjax.distill(config)
    assert newest.exists()


def test_a_failed_write_leaves_the_last_good_checkpoint(config, tmp_path):
    kdjax.distill(config, ["checkpoint_seconds=0"])
    run = tmp_path / "run"
    shutil.copytree(run, tmp_path / "whole")
    newest, older = unfinish(run)
    shutil.rmtree(newest)
    kdjax.distill(config, [f"workdir={tmp_path}/whole"])
    shutil.copy(tmp_path / "whole/summary.json", run)  # the teacher is written already

    process = helpers.start("train", "--config", helpers.saved(config, tmp_path / "c.yaml"))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))  # writes fail part-way
    result = helpers.finish(process)
    assert (result.returncode, "cannot write a checkpoint" in result.stderr) == (1, True)
    assert list(older.parent.iterdir()) == [older]
    kdjax.distill(config)
    assert_same(run, tmp_path / "whole")


def test_a_failed_write_waits_for_the_other_arrays(config, tmp_path, monkeypatch):
    write, started, finished = ocp.type_handlers.NumpyHandler._open_and_write, [], []

    async def fail_first_and_delay_others(handler, *arguments):
        started.append(handler)
        if len(started) == 1:
            raise OSError("no space left")
        await asyncio.sleep(0.3)
        finished.append(await write(handler, *arguments))

    handler_type = ocp.type_handlers.NumpyHandler
    monkeypatch.setattr(handler_type, "_open_and_write", fail_first_and_delay_others)
    with pytest.raises(KdjaxError, match=r"cannot write a checkpoint .*no space left"):
        kdjax.distill(config)
    assert len(finished) == len(started) - 1 > 0
    assert list((tmp_path / "run/checkpoints/student").iterdir()) == []
