"""FSDP gives one device's result, with an eighth of the state on each."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from kdjax.backends.cpu.policy import Cpu
from kdjax.backends.mesh import Devices
from kdjax.config.loading import load_config
from kdjax.config.training import TrainConfig
from kdjax.runs.planner import Planner
from kdjax.training import Settings, memory
from kdjax.training.checkpoints import Checkpoints
from kdjax.training.learner import compiled_steps
from kdjax.training.tally import Tally
from tests.language import tiny
from tests.test_accelerators import FAMILIES, step_of

SHARDED = Devices.first().sharding(True)


def on_first_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("family", ["mlp", "resnet8", "vit", "encoder", "decoder"])
def test_a_sharded_step_is_one_devices(family):
    recipe, variables, batch = step_of(*FAMILIES[family], rows=16)
    batches, found = jax.tree.map(lambda x: np.asarray(x)[None], batch), []
    for devices in Devices.first(1), SHARDED:
        own = dataclasses.replace(recipe, devices=devices)
        given = devices.shard(batches._replace(settings=None, teacher_head=None), axis=1)
        given = given._replace(settings=batches.settings, teacher_head=batch.teacher_head)
        state, metrics = compiled_steps(own, devices)(start := own.init(variables, 0), given)
        found.append(jax.device_get((state.params, state.buffers, metrics["loss"])))
    chex.assert_trees_all_close(*found, atol=1e-5)
    assert jax.tree.leaves(SHARDED.layout(start)) == [x.sharding for x in jax.tree.leaves(start)]
    assert on_first_device(state) < 1.1 * memory.size_of(state) / 8


def test_a_checkpoint_opens_under_any_sharding_and_damage_is_seen(tmp_path):
    recipe, variables, _ = step_of(*FAMILIES["mlp"])
    one, folder = Devices.first(1), Checkpoints(tmp_path)
    state = recipe.init(variables, 0)
    other = jax.tree.map(lambda x: x + 1 if x.dtype == np.float32 else x, state)
    for step, (before, after) in enumerate([(SHARDED, one), (one, SHARDED), (SHARDED, SHARDED)]):
        folder.save(before.place(other), Tally(step), before)
        found, tally = folder.restore(after.place(state), after)
        chex.assert_trees_all_equal((jax.device_get(found), tally.step), (other, step))
    largest = max((tmp_path / "2").rglob("d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(bytes(largest.stat().st_size))
    assert folder.restore(SHARDED.place(state), SHARDED)[1].step == 1


@pytest.mark.parametrize(("sharding", "repeats"), [("fsdp", True), ("replicated", False)])
def test_the_estimate_is_within_a_quarter_of_xlas(sharding, repeats):
    options = {"width": 512, "depth": 6, "heads": 8, "key_heads": 2, "hidden": 2048}
    recipe, variables, batch = step_of("decoder", options, 16, 16_000, 256, optimizer="adamw")
    devices = Devices.first().sharding(sharding == "fsdp")
    recipe = dataclasses.replace(recipe, devices=devices, rematerialize=repeats)
    batches = devices.shard(
        jax.tree.map(lambda x: x[None], batch._replace(settings=None, teacher_head=None)), 1
    )
    settings = Settings(*np.ones((7, 1), np.float32), np.ones(1, bool))
    batches = batches._replace(settings=settings, teacher_head=devices.place(batch.teacher_head))
    lowered = compiled_steps(recipe, devices).lower(recipe.init(variables, 0), batches)
    sizes = lowered.compile().memory_analysis()
    train, taught = TrainConfig(batch_size=16), memory.Taught(recipe.model, "float32")
    state, working, _ = memory.footprint(recipe, train, taught, 8, devices.shards)
    theirs = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    print(f"estimated {state + working:,} bytes, and XLA has {theirs:,}")
    assert state + working == pytest.approx(theirs, rel=0.25)


def test_auto_takes_the_first_way_that_fits(tmp_path, monkeypatch):
    config, found = load_config(tiny.job(tmp_path, student={"model": "decoder"})), []
    planner = Planner(config)
    setup = planner.setup(config, tmp_path)
    for room in 10**9, 5 * 10**7, 1:
        monkeypatch.setattr(Cpu, "memory", lambda _, room=room: room)
        stage = planner.stage("student", config, setup)
        found.append((stage.devices.shards, stage.recipe.rematerialize, setup.devices.shards))
    assert found == [(False, False, False), (True, False, False), (True, True, True)]
    held = setup.teacher._on(setup.devices)
    assert on_first_device(held) == memory.size_of(held) / 8
