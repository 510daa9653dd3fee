"""Whatever a teacher ends in, and in whichever order it has its classes."""

import dataclasses
import shlex

import chex
import numpy as np
import pytest
import torch

import kdjax
from kdjax import KdjaxError
from kdjax.formats import model_folder, pytorch
from kdjax.tasks.classification import Classification
from tests import helpers

FLAX, TORCH = "tests.own_code:Ending", "torch:tests.own_torch:Ending"


@pytest.fixture
def student(config, tmp_path):
    runs = []

    def run(teacher, *overrides):
        runs.append(tmp_path / f"run{len(runs)}")
        config["train"]["optimizer"] = "sgd"
        kdjax.distill(config | {"teacher": teacher, "workdir": str(runs[-1])}, overrides)
        return helpers.weights(runs[-1])

    return run


@pytest.fixture
def saved(teacher, tmp_path):
    """The section for the usual teacher in a PyTorch file, with its head times a matrix."""
    loaded = kdjax.load(teacher)

    def saved(model, ending="logits", head=None):
        file = tmp_path / f"{len(list(tmp_path.glob('*.pt')))}.pt"
        pytorch.write_state_dict(loaded.variables, file)
        state, head = torch.load(file), torch.tensor(np.eye(10) if head is None else head).float()
        torch.save(state | {key: head @ state[key] for key in ("fc3.weight", "fc3.bias")}, file)
        steps = loaded.model.preprocessing
        given = {"weights": str(file), "mean": steps.mean, "std": steps.std}
        return given | {"model": model, "options": {"ending": ending}}

    return saved


@pytest.mark.parametrize(
    ("model", "ending"),
    [
        (FLAX, "softmax"),
        (FLAX, "dict"),
        (TORCH, "softmax"),
        (TORCH, "log_softmax"),
        (TORCH, "dict"),
    ],
)
def test_any_ending_gives_the_same_student(model, ending, student, saved, config):
    chex.assert_trees_all_close(
        student(saved(model, ending)), student(config["teacher"]), atol=1e-4
    )


def test_so_does_a_file_of_probabilities(student, config, teacher, arrays, tmp_path):
    logits = torch.tensor(np.array(kdjax.load(teacher)(arrays["x_train"])))
    np.save(tmp_path / "p.npy", logits.softmax(-1))
    found = student({"logits": f"{tmp_path}/p.npy"})
    chex.assert_trees_all_close(found, student(config["teacher"]), atol=1e-4)


@pytest.mark.parametrize("model", [FLAX, TORCH])
def test_one_score_teaches_two_classes(model, student, saved, arrays, tmp_path):
    kept = {part: np.isin(arrays[f"y_{part}"], (4, 9)) for part in ("train", "test")}
    pair = {name: x[kept[name[2:]]] // (9 if name[0] == "y" else 1) for name, x in arrays.items()}
    np.savez(tmp_path / "pair.npz", **pair)
    source, rows = f"data.source={tmp_path}/pair.npz", np.eye(10)[[4, 9]] / 3
    expected = student(saved(model, head=rows), source)
    for ending in ("one logit", "sigmoid"):
        found = student(saved(model, ending, rows[1:] - rows[:1]), source)
        chex.assert_trees_all_close(found, expected, atol=1e-4)


def test_a_student_that_ends_in_softmax_trains_and_loads_as_logits(
    student, config, arrays, tmp_path
):
    plain, soft = (
        student(config["teacher"], f"student={{model: '{FLAX}', options: {{ending: {ending}}}}}")
        for ending in ("logits", "softmax")
    )
    chex.assert_trees_all_close(soft, plain, atol=1e-4)
    assert kdjax.load(tmp_path / "run1/student", trust=FLAX)(arrays["x_test"]).min() < 0


@pytest.mark.parametrize("kind", [FLAX, TORCH, "logits"])
def test_another_order_is_named_and_the_advice_mends_it(
    kind, student, saved, config, teacher, arrays, tmp_path
):
    order = [0, 1, 2, 5, 3, 4, 6, 7, 8, 9]
    np.save(tmp_path / "z.npy", np.array(kdjax.load(teacher)(arrays["x_train"]))[:, order])
    section = (
        {"logits": f"{tmp_path}/z.npy"} if kind == "logits" else saved(kind, head=np.eye(10)[order])
    )
    with pytest.raises(
        KdjaxError, match=r"another order .* answers 4 for 3, 5 for 4, 3 for 5"
    ) as caught:
        student(section)
    (advice,) = shlex.split(str(caught.value).split("; set ")[1])
    chex.assert_trees_all_close(student(section, advice), student(config["teacher"]), atol=1e-4)


def test_a_model_folders_classes_are_matched_by_name(student, config, teacher, tmp_path):
    loaded = kdjax.load(teacher)
    for name in ("fc3.weight", "fc3.bias"):
        loaded.variables.params[name] = loaded.variables.params[name][::-1]
    model_folder.save(
        dataclasses.replace(
            loaded,
            model=dataclasses.replace(
                loaded.model, task=Classification(tuple(loaded.class_names[::-1]))
            ),
        ),
        tmp_path / "t",
    )
    found = student({"weights": str(tmp_path / "t")})
    chex.assert_trees_all_close(found, student(config["teacher"]), atol=1e-4)

    model_folder.save(loaded, tmp_path / "t")  # one member of three is outvoted, but still seen
    with pytest.raises(KdjaxError, match="another order"):
        student(
            {"ensemble": [config["teacher"], config["teacher"], {"weights": str(tmp_path / "t")}]}
        )
