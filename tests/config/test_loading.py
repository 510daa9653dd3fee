import contextlib
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kdjax import KdjaxError, load_config
from kdjax.config import grid, loading, text

CLEAN = """\
data: {source: demo}
teacher: {model: mlp}
student: {model: mlp}
train:
  optimizer: adam
  learning_rate: 0.0001
  epochs: 10
"""


@pytest.mark.parametrize("name", loading.bundled())
def test_bundled_configs_survive_a_round_trip(name, tmp_path):
    config = load_config(name)
    (tmp_path / "again.yaml").write_text(loading.to_yaml(config))
    assert load_config(tmp_path / "again.yaml") == config == load_config(config)


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0001", "1e-4").encode(),
        CLEAN.replace("0.0001", "'1E-4'").encode(),
        CLEAN.replace("epochs: 10", "epochs: 010").encode(),
        CLEAN.replace("epochs: 10", "epochs: 1e1").encode(),
        CLEAN.replace("adam", "Adam").replace("mlp", "MLP").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n# 蒸馏\n{CLEAN}loss:\n".encode(),
        CLEAN.replace("teacher: ", "teacher: &m ")
        .replace("student: {model: mlp}", "student: {<<: *m}")
        .encode(),
    ],
)
def test_files_as_people_type_them(typed, tmp_path):
    path = tmp_path / "my 配置.yaml"
    path.write_text(CLEAN)
    clean = load_config(path)
    path.write_bytes(typed)
    assert load_config(path) == clean


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (b"", "has no settings"),
        (CLEAN.replace("source: demo", "").encode(), "data.source is missing"),
        (CLEAN.encode() + b"  epochs: 3\n", "line 8.*the key epochs is repeated"),
        (CLEAN.replace("  epochs", "\tepochs").encode(), "line 7 is not valid YAML.*no tabs"),
        (b"# caf\xe9\n" + CLEAN.encode(), "save it as UTF-8"),
        (b"seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"a: " + b"[" * 10_000, "nested deeper than the limit"),
        (b"a: &a [*a]", "nested deeper than the limit"),
        (b"#" * 2**21, "over the limit of 1 MB"),
        (
            b"a0: &a0 [0]\n"
            + b"".join(b"a%d: &a%d [%s]\n" % (n + 1, n + 1, b"*a%d," % n * 9) for n in range(12)),
            "more than the limit of 100,000 values",
        ),
    ],
    ids=range(10),
)
def test_files_that_are_refused(typed, message, tmp_path):
    (tmp_path / "c.yaml").write_bytes(typed)
    with pytest.raises(KdjaxError, match=message):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.temprature=2", "loss: unknown key temprature; did you mean temperature"),
        ("train.lr=2", "did you mean learning_rate"),
        ("loss.alpha=0.5", "no `alpha`.*loss.hard_weight.*loss.soft_weight"),
        ("alpha=0.5", "no `alpha`"),
        ("loss.temperature=0", "loss.temperature should be greater than 0"),
        ("loss.temperature=nan", "loss.temperature should be a finite number"),
        ("loss.temperature={schedule: linear, start: 4, end: 0}", "must stay greater than 0"),
        ("loss.hard_weight=-0.1", "loss.hard_weight should be greater than or equal to 0"),
        ("loss.hard_weight=rest", "only one weight can be `rest`"),
        ("loss.hard_weight={schedule: cosine, start: 1}", "needs `end`"),
        ("loss.preset=similar", "`features` names no layers"),
        ("train.epochs=true", "train.epochs: should be a number"),
        ("train.optimizer=lion", "'adamw' or 'muon'"),
        ("train.accumulate=5", "must divide batch_size"),
        ("train.augment.crop=4", "for a padded crop set `shift`"),
        ("student.options.hidden.2=4", "no position in a list of 2"),
        ("train.milestones=[5]", "set schedule to step"),
        ("loss={features: [{student: a, teacher: b}]}", "needs a feature_weight"),
        ("workdir=007", "start the path with ./"),
        ("seed", "write key=value"),
    ],
)
def test_overrides_that_are_refused(override, message):
    with pytest.raises(KdjaxError, match=message) as caught:
        load_config("mnist", [override])
    assert "\n" not in str(caught.value)


def test_overrides_reach_into_lists_and_expand_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load_config("mnist", ["student.options.hidden.1=7", "data.source=~/我的 数据.npz"])
    assert config.student.options == {"hidden": [20, 7]}
    assert config.data.source == str(tmp_path / "我的 数据.npz")


@pytest.mark.parametrize("name", ["try #2", "#2", "c# 2"])
def test_a_hash_in_an_override_is_no_comment(name):
    assert load_config("mnist", [f"workdir={name}"]).workdir == str(Path(name).resolve())


def test_a_preset_outranks_the_file_but_not_later_overrides():
    features = "loss.features=[{student: hidden1, teacher: hidden1}]"
    loss = load_config("mnist", [features, "loss.preset=little_data", "loss.soft_weight=0.25"]).loss
    assert (loss.hard_weight, loss.soft_weight, loss.feature_weight) == (0.7, 0.25, 0.1)


def test_a_missing_file_names_the_nearest_bundled_config():
    with pytest.raises(KdjaxError, match="did you mean quickstart"):
        load_config("quickstrat.yaml")


def test_grids():
    found = grid.parse_grid(["loss.temperature=1,2.5", "student.options.hidden=[8,8],[4]"])
    assert found == {"loss.temperature": [1, 2.5], "student.options.hidden": [[8, 8], [4]]}
    assert len(grid.expand(loading.override("mnist", [("sweep.grid", found)]))) == 4
    huge = {
        key: list(range(1, 1000))
        for key in ("loss.temperature", "train.epochs", "train.batch_size")
    }
    with pytest.raises(KdjaxError, match="over the limit of 2,000"):
        grid.expand(loading.override("mnist", [("sweep.grid", huge)]))


KEYS = st.sampled_from([key for key, _ in loading.dotted(load_config("mnist").model_dump())])
TYPED = st.lists(
    st.sampled_from(
        [*"[]{},:.-=&*!#'\"~ \n\0a1é", "1e9", "null", "rest", "!!int ", "<<", "schedule"]
    ),
    max_size=8,
).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e30, 1e30) | TYPED


@given(KEYS | TYPED, st.sampled_from(["", ".0", ".x"]), TYPED)
@example(key="workdir", more="", value="~nobody-at-all")
@settings(max_examples=500)
def test_any_override_or_grid_gives_a_config_or_our_own_error(key, more, value):
    with contextlib.suppress(KdjaxError):
        config = load_config("mnist", [f"{key}{more}={value}"])
        assert load_config(text.parse(loading.to_yaml(config), "it")) == config
    with contextlib.suppress(KdjaxError):
        assert grid.expand(
            loading.override("mnist", [("sweep.grid", grid.parse_grid([f"{key}{more}={value}"]))])
        )


@given(st.lists(st.recursive(SCALARS, st.lists, max_leaves=4), min_size=1, max_size=4))
def test_values_are_read_as_they_are_shown(values):
    assert grid.parse_grid([f"key={','.join(map(text.inline, values))}"]) == {"key": values}
