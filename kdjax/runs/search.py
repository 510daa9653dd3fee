"""A local search over the learning rate and the number of steps. It trains nothing itself."""

import math
from collections.abc import Callable, Container, Iterable, Sequence

from kdjax.reporting.outcome import Setting

FACTOR = 3  # between neighbouring rates, and between neighbouring step counts
MAX_WIDENINGS = 5  # of the range of rates, each by one rate at either end
COLLAPSE_STANDARD_ERRORS = 3
MIN_STEPS = 30
MIN_INITIAL_STEPS = 100
MIN_INITIAL_PASSES = 12  # over the labels; shorter trainings say little about the best rate


def list_step_counts(max_steps: int) -> list[int]:
    """Returns `max_steps`, a third of it, a ninth and so on, in ascending order."""
    counts = [max_steps]
    while max_steps / FACTOR ** len(counts) >= MIN_STEPS:
        counts.append(round(max_steps / FACTOR ** len(counts)))
    return counts[::-1]


def choose_initial_steps(step_counts: Sequence[int], steps_per_pass: int) -> int:
    """Returns the step count to search rates at, given the steps of a pass over the labels."""
    min_steps = max(MIN_INITIAL_STEPS, MIN_INITIAL_PASSES * steps_per_pass)
    return next((steps for steps in step_counts if steps >= min_steps), step_counts[-1])


class GridSearch:
    """Finds the best setting by scores in which higher is better, and NaN means divergence."""

    def __init__(
        self,
        evaluate: Callable[[Sequence[Setting]], Sequence[float]],
        standard_error: Callable[[float], float],
        default_rate: float,
        known_rates: Iterable[float] = (),
    ) -> None:
        """Sets up a search, and evaluates nothing yet.

        Args:
            evaluate: returns a score for each setting.
            standard_error: returns that of a score.
            default_rate: the config's learning rate, which wins ties.
            known_rates: rates that were trained already, and so anchor the grid.
        """
        self.scores: dict[Setting, float] = {}
        self._evaluate, self._standard_error = evaluate, standard_error
        self._default_rate = default_rate
        anchors = {default_rate, *known_rates}
        self.initial_rates = anchors if len(anchors) >= 3 else _widen(anchors)
        grid = self.initial_rates
        for _ in range(MAX_WIDENINGS):
            grid = _widen(grid)
        self._grid = sorted(grid)
        self.rate_limits = min(grid), max(grid)

    def add(self, settings: Iterable[Setting]) -> None:
        """Evaluates those of `settings` that have no score yet."""
        missing = sorted(set(settings) - set(self.scores))
        if missing:
            self.scores.update(zip(missing, self._evaluate(missing), strict=True))

    def search_rates(self, steps: int, rates: Iterable[float]) -> None:
        """Evaluates `rates`, and extends them until both ends are clearly worse than the best."""
        self.add(Setting(rate, steps) for rate in rates)
        while missing := self._find_neighbours_of_leaders(steps) - set(self.scores):
            self.add(missing)

    def search_step_counts(self, step_counts: Sequence[int]) -> None:
        """From the best setting, trains longer or else shorter for as long as that does better."""
        start = self.best
        if start is None:
            return
        index = step_counts.index(start.steps)
        for direction in (step_counts[index + 1 :], step_counts[:index][::-1]):
            for steps in direction:
                self.add([setting := Setting(start.rate, steps)])
                if self.best != setting:
                    break
            if self.best != start:
                return

    @property
    def best(self) -> Setting | None:
        """The first of `list_choices`; None if every setting diverged."""
        return next(iter(self.list_choices()), None)

    def list_choices(self) -> list[Setting]:
        """Like `rank`, but a setting next to a rate that collapses comes last."""
        return sorted(self.rank(), key=self._is_near_collapse)

    def rank(self, steps: int | None = None) -> list[Setting]:
        """Returns the settings within one standard error of the best, best first.

        A tie goes to the rate nearest to the config's, and then to the one evaluated first.
        With `steps`, only settings of that length count.
        """
        scores = {
            setting: score
            for setting, score in self.scores.items()
            if steps in (None, setting.steps) and not math.isnan(score)
        }
        if not scores:
            return []
        best_score = max(scores.values())
        threshold = best_score - self._standard_error(best_score)
        leaders = [setting for setting, score in scores.items() if score >= threshold]
        return sorted(leaders, key=lambda setting: (-scores[setting], self._distance(setting.rate)))

    def find_clearly_above(self, score: float, excluded: Container[Setting]) -> list[Setting]:
        """Returns the settings that beat `score` by two standard errors, best first."""
        threshold = score + 2 * self._standard_error(score)
        settings = [one for one in self.scores if one not in excluded]
        better = [setting for setting in settings if self.scores[setting] > threshold]
        return sorted(better, key=lambda setting: -self.scores[setting])

    def _is_near_collapse(self, setting: Setting) -> bool:
        """Whether the next higher rate did far worse, so that another seed may at this one."""
        index = self._grid.index(setting.rate)
        higher_rates = self._grid[index + 1 : index + 2]
        for other, score in self.scores.items():
            own_score = self.scores.get(Setting(setting.rate, other.steps))
            if other.rate in higher_rates and own_score is not None and not math.isnan(own_score):
                floor = own_score - COLLAPSE_STANDARD_ERRORS * self._standard_error(own_score)
                if not score >= floor:  # NaN too
                    return True
        return False

    def _distance(self, rate: float) -> int:
        return abs(self._grid.index(rate) - self._grid.index(self._default_rate))

    def _find_neighbours_of_leaders(self, steps: int) -> set[Setting]:
        indices = [self._grid.index(setting.rate) for setting in self.rank(steps)]
        if not indices:  # every rate diverged, so only a lower one can do better
            indices = [min(self._grid.index(rate) for rate, n in self.scores if n == steps)]
        return {
            Setting(rate, steps)
            for index in indices
            for rate in self._grid[max(index - 1, 0) : index + 2]
        }


def _widen(rates: set[float]) -> set[float]:
    ends = min(rates) / FACTOR, max(rates) * FACTOR
    return rates | {float(f"{rate:.2g}") for rate in ends}
