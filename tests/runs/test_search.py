"""The search over learning rates and lengths, on tables of scores."""

import math

import hypothesis
import pytest
from hypothesis import strategies as st

from kdjax.reporting.outcome import Setting
from kdjax.runs.search import GridSearch, choose_initial_steps, list_step_counts


def create_search(score, standard_error=0.01, known_rates=()):
    def evaluate(settings):
        assert search.scores.keys().isdisjoint(settings)
        return [score(*setting) for setting in settings]

    search = GridSearch(evaluate, lambda _: standard_error, 1e-3, known_rates)
    return search


@hypothesis.given(st.integers(-5, 5), st.integers(0, 4), st.integers(0, 4))
def test_it_finds_the_peak_of_a_concave_surface(rate_exponent, peak_index, initial_index):
    step_counts = list_step_counts(8100)[1:]
    peak = Setting(1e-3 * 3**rate_exponent, step_counts[peak_index])

    def score(rate, steps):
        return -(math.log(rate / peak.rate) ** 2) - math.log(steps / peak.steps) ** 2

    search = create_search(score)
    search.search_rates(step_counts[initial_index], search.initial_rates)
    search.search_step_counts(step_counts)
    assert search.best == pytest.approx(peak, rel=0.1)
    assert search.best.rate not in search.rate_limits
    assert len(search.scores) <= 3 + abs(rate_exponent) + abs(peak_index - initial_index) + 2


def test_it_crosses_a_plateau_whose_scores_are_within_the_noise():
    search = create_search(lambda rate, _: {0.081: 0.9, 1e-3: 0.105}.get(rate, 0.1))
    search.search_rates(100, search.initial_rates)
    assert search.best == Setting(0.081, 100)


def test_it_lowers_a_rate_that_diverges():
    search = create_search(lambda rate, _: math.nan if rate > 5e-5 else rate * 1e4)
    search.search_rates(100, search.initial_rates)
    assert search.best == Setting(3.7e-5, 100)


def test_it_has_no_best_if_every_rate_diverges():
    search = create_search(lambda *_: math.nan)
    search.search_rates(100, search.initial_rates)
    search.search_step_counts([100, 300])
    assert search.best is None


def test_a_tie_goes_to_the_configs_rate_and_the_first_length():
    search = create_search(lambda *_: 1.0)
    search.search_rates(300, search.initial_rates)
    search.search_step_counts([100, 300, 900])
    assert search.best == Setting(1e-3, 300)


def test_a_sweeps_rates_are_reused():
    search = create_search(lambda rate, _: -abs(math.log10(rate) + 3), known_rates=[1e-4, 1e-2])
    search.search_rates(100, search.initial_rates)
    assert [setting.rate for setting in search.scores] == [1e-4, 1e-3, 1e-2]


def test_few_labels_get_a_short_search_and_many_get_the_full_length():
    step_counts = list_step_counts(8420)
    assert step_counts == [35, 104, 312, 936, 2807, 8420]
    assert choose_initial_steps(step_counts, steps_per_pass=16) == 312
    assert choose_initial_steps(step_counts, steps_per_pass=2105) == 8420


def test_a_tie_is_not_resolved_next_to_a_rate_that_collapses():
    scores = {1e-3: 0.97, 3e-3: 0.995, 9e-3: 1.0}
    search = create_search(lambda rate, _: scores.get(rate, 0.5))
    search.search_rates(100, search.initial_rates)
    assert [setting.rate for setting in search.list_choices()] == [3e-3, 9e-3]
    better = search.find_clearly_above(0.96, excluded={Setting(9e-3, 100)})
    assert better == [Setting(3e-3, 100)]
