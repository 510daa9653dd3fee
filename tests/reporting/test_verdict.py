"""The verdict's rules, on made-up answers."""

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

import kdjax
from kdjax.data.dataset import Source, Split
from kdjax.reporting.gaps import gap_between
from kdjax.reporting.outcome import Comparison, Finalist, Outcome, Search, Setting
from kdjax.reporting.verdict import judge
from kdjax.training import Recipe
from tests import helpers

LABELS = np.arange(1000) % 2
SECTIONS = {"data": {"source": "demo"}, "teacher": {"model": "mlp"}, "student": {"model": "mlp"}}


def outcome(correct, labels=LABELS):
    """It gets the first so many examples right."""
    return Outcome({}, [], np.eye(2)[labels ^ (np.arange(len(labels)) >= correct)])


def split(labels, classes):
    return Split.whole(Source.of(labels[:, None]), helpers.numbered(classes), labels, "x")


def create_finalist(rate, outcomes):
    return Finalist(Setting(rate, 100), outcomes)


def create_search(finalists, tied=()):
    scores = {Setting(rate, 100): 0.9 for rate in (1, 2, 3)}
    limits = dict.fromkeys(finalists, (1, 3))
    return Search(dict.fromkeys(finalists, scores), finalists, limits, tied)


def verdict(
    students, baselines, rival=None, rate=2, searched=True, labels=LABELS, teacher=990, tied=()
):
    students, baselines, rival = (
        [outcome(n, labels) for n in side or ()] for side in (students, baselines, rival)
    )
    finalists = {
        "student": [create_finalist(2, students)],
        "baseline": [
            create_finalist(rate, baselines),
            *[create_finalist(2.5, rival)] * bool(rival),
        ],
    }
    search = create_search(finalists, tied)
    x = np.zeros((1000, 1))
    data = helpers.dataset({"x_train": x, "y_train": labels, "x_test": x, "y_test": labels})
    sides = outcome(teacher, labels), students[:1], baselines[:1]
    return judge(
        Comparison(kdjax.load_config(SECTIONS), data, *sides, search=search if searched else None)
    )


AHEAD, BEHIND = [920, 921, 919], [900, 901, 899]


def test_the_gap_is_weighed_against_the_noise_of_examples_and_seeds():
    one_seed = verdict([920], [900], searched=False)
    assert one_seed.answer == "unconfirmed"
    assert one_seed.gap[:2] == pytest.approx((0.02, 1.96 * (0.02 * 0.98 / 1000) ** 0.5), rel=0.1)
    assert verdict(AHEAD, BEHIND, searched=False).answer == "unconfirmed"
    assert verdict(AHEAD, BEHIND).answer == "helped"
    assert verdict(BEHIND, AHEAD).answer == "hurt"
    assert verdict([902, 903, 901], BEHIND).answer == "unclear"
    assert verdict([960, 920, 880], BEHIND).answer == "unclear"
    assert verdict([920], [], searched=False).answer is None


def test_the_loser_must_have_had_its_chance():
    assert verdict(AHEAD, BEHIND, rate=3).answer == "unclear"  # it may do better beyond
    assert verdict(AHEAD, BEHIND, rival=[918, 919, 917]).answer == "unclear"
    assert verdict(AHEAD, BEHIND, rival=[980, 981, 982]).answer == "unclear"
    assert verdict(AHEAD, BEHIND, rival=[890, 891, 892]).answer == "helped"
    assert verdict(AHEAD, BEHIND, rival=[905, 906, 904]).gap.value == pytest.approx(0.015)
    assert verdict(AHEAD, [880, 881, 882], rate=1, rival=BEHIND).answer == "helped"


def test_accuracy_that_is_bought_with_a_rare_class_did_not_help():
    rare_first = (np.arange(1000) < 30) * 1
    blind = Outcome({}, [], np.eye(2)[np.zeros(1000, int)])
    found = verdict(AHEAD, BEHIND, labels=rare_first)
    assert found.answer == "helped"
    comparison = Comparison(
        kdjax.load_config(SECTIONS),
        helpers.dataset({f"{a}_{part}": rare_first for a in "xy" for part in ("train", "test")}),
        blind,
        [blind],
        baselines := [outcome(900, rare_first)],
        search=create_search(
            {
                "student": [create_finalist(2, [blind] * 3)],
                "baseline": [create_finalist(2, baselines * 3)],
            },
        ),
    )
    assert (judge(comparison).gap.sign, judge(comparison).answer) == (1, "unclear")


def test_the_share_of_the_teachers_lead():
    assert verdict(AHEAD, BEHIND, teacher=980).facts["share_of_lead"] == pytest.approx(0.25)
    assert "share_of_lead" not in verdict(AHEAD, BEHIND, teacher=901).facts


def test_three_examples_show_nothing():
    labels = LABELS[:3]
    assert not gap_between(
        [outcome(3, labels)], [outcome(0, labels)], split(labels, 2), "accuracy"
    ).sign


@pytest.mark.filterwarnings("ignore::UserWarning")
@hypothesis.given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_the_metrics_are_scikit_learns(pairs):
    from sklearn import metrics

    labels, predictions = np.array(pairs).T
    assert [*helpers.numbered(6).measure(predictions, labels).values()] == pytest.approx(
        [
            metrics.accuracy_score(labels, predictions),
            metrics.balanced_accuracy_score(labels, predictions),
            metrics.f1_score(labels, predictions, average="macro"),
        ]
    )


def test_class_weights_are_pytorchs():
    batch, student = helpers.random_batch(40), helpers.predictor("mlp", hidden=[4])
    config = kdjax.load_config(SECTIONS, ["loss.class_weights={3: 5, 7: 0}"])
    recipe = Recipe.of(student.model, config.train, config.loss, split=split(batch.labels, 10))
    expected = F.cross_entropy(
        torch.tensor(np.array(student(batch.inputs))),
        torch.tensor(batch.labels).long(),
        torch.tensor([1.0, 1, 1, 5, 1, 1, 1, 0, 1, 1]),
    )
    _, metrics = recipe.step(recipe.init(student.variables, 0), batch)
    assert metrics["hard_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_another_rate_is_advised_only_if_validation_data_can_tell_it_from_the_configs():
    assert "did better" in str(verdict(AHEAD, BEHIND, tied=[2]).notes)
    assert "did better" not in str(verdict(AHEAD, BEHIND, tied=[2, 1e-3]).notes)
