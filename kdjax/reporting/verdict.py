"""Did distillation help?"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from kdjax.reporting.gaps import Gap, gap_between
from kdjax.reporting.outcome import Comparison, Search

Answer = Literal["helped", "hurt", "unclear", "unconfirmed"]
_HEADLINES = {
    "helped": "Distillation helped",
    "hurt": "Distillation hurt",
    "unclear": "No clear effect",
    "unconfirmed": "Unconfirmed",
    None: "No baseline, so no verdict",
}


class Verdict(NamedTuple):
    answer: Answer | None
    """None without a baseline."""
    gap: Gap
    """The student's lead over the baseline on the test set."""
    warning: str
    """What must be read before all else, or nothing."""
    detail: str
    notes: list[str]
    facts: dict[str, Any]
    """For the student's entry in summary.json."""

    @property
    def headline(self) -> str:
        return _HEADLINES[self.answer]


def judge(comparison: Comparison) -> Verdict:
    """The verdict on a finished run, with the sentences that explain it."""
    task, metric = comparison.data.task, comparison.metric
    blind_spots = (
        task.blind_spots(role, task.answers(outputs), comparison.labels)
        for role, outputs in comparison.outputs.items()
    )
    notes = [*filter(None, blind_spots), *comparison.caveats]
    if not comparison.baselines:
        score = f"The student's {metric.name} is {_shown(comparison, 'student')}."
        advice = " Set baseline=true to train it without a teacher too."
        detail = score + advice * bool(comparison.data.train.labelled.any())
        return Verdict(None, Gap(0, 0, metric), "", detail, notes, {})

    gap = _gap(comparison, "student", "baseline")
    answer, reason = _decide(comparison, gap)
    facts: dict[str, Any] = {"verdict": answer, "gap": gap.value, "noise": gap.noise}
    warning = ""
    if comparison.head_only_leads:
        notes.insert(0, "The baseline here is head_only, which did better than training it all.")
    if "teacher" in comparison.outputs:
        if (lead := _gap(comparison, "teacher", "baseline")).sign > 0:
            facts["share_of_lead"] = share = gap.value / lead.value
            gained = f"The student gained {f'{share:.0%}' if share > 0 else 'none'}"
            notes.insert(0, f"{gained} of the teacher's lead of {metric.difference(lead.value)}.")
        else:
            warning = (
                f"The teacher is {'no' if lead.value <= 0 else 'not clearly'} better than the "
                f"baseline: its {metric.name} is {_shown(comparison, 'teacher')} against "
                f"{_shown(comparison, 'baseline')}. Improve it first."
            )
    if search := comparison.search:
        chosen = {role: finalists[0].setting for role, finalists in search.finalists.items()}
        facts["best_learning_rates"] = {role: setting.rate for role, setting in chosen.items()}
        notes += _describe_settings(comparison, search)
    detail = f"{_scores(comparison, gap)} {reason}".strip()
    return Verdict(answer, gap, warning, detail, notes, facts)


def _gap(comparison: Comparison, first: str, second: str, metric: str | None = None) -> Gap:
    ours, theirs = map(comparison.contestant, (first, second))
    return gap_between(ours, theirs, comparison.data.test, metric or comparison.metric_key)


def _decide(comparison: Comparison, gap: Gap) -> tuple[Answer, str]:
    """The answer and, unless it is plain, the reason."""
    if not comparison.config.loss.uses_teacher:
        return "unclear", "The loss gives the teacher no weight, so no gap can be its doing."
    if (search := comparison.search) is None:
        return "unconfirmed", "Seeds or the learning rate alone can open such a gap."
    if not gap.sign:
        return "unclear", "That is within the noise."

    winner, loser = ("student", "baseline")[:: gap.sign]
    if len(search.finalists[winner]) > 1:  # it lost at first, and cannot win by its extra tries
        return (
            "unclear",
            "But at the settings that validation data chose, it is the reverse.",
        )
    rate = comparison.finalist(loser).setting.rate
    if rate in search.rate_limits[loser]:
        return "unclear", (
            f"But the {loser} was best at the last rate tried, and may do better beyond it; "
            f"run again with train.learning_rate={rate:g}."
        )
    if other := comparison.data.task.second_opinion(comparison.metric_key):
        second = _gap(comparison, "student", "baseline", other)
        if second.value * gap.sign < 0:
            return "unclear", (
                f"But in {second.metric.name} it is {second}; set `metric` to what matters to you."
            )
    return "helped" if gap.sign > 0 else "hurt", ""


def _shown(comparison: Comparison, role: str) -> str:
    return comparison.metric.show(comparison.score(comparison.contestant(role)))


def _scores(comparison: Comparison, gap: Gap) -> str:
    seeds = len(comparison.contestant("student"))
    opening = "The"
    if comparison.search:
        is_tuned = "student" in comparison.search.validation
        opening = "With both sides tuned, the" if is_tuned else "With the baseline tuned, the"
    return (
        f"{opening} student's {gap.metric.name} is {_shown(comparison, 'student')} and the "
        f"baseline's {_shown(comparison, 'baseline')}: a gap of {gap} (95%, from "
        f"{len(comparison.labels):,} test examples and "
        f"{f'{seeds} seeds' if seeds > 1 else 'one seed'})."
    )


def _describe_settings(comparison: Comparison, search: Search) -> Iterator[str]:
    for role in search.validation:
        chosen, strongest = search.finalists[role][0], comparison.finalist(role)
        if strongest.setting != chosen.setting:
            score = comparison.metric.show(comparison.score(chosen.outcomes))
            yield (
                f"For the {role}, validation data chose {chosen.setting}, which scores {score}. "
                f"It did better at {strongest.setting}, and has the benefit of the doubt."
            )
        elif role == "baseline":
            yield f"For the baseline, validation data chose {chosen.setting}."
    given = comparison.config.train.learning_rate
    best = search.finalists["student"][0].setting.rate
    if given not in (best, *search.leading_student_rates):
        yield (
            f"The student that is kept has a learning rate of {given:g}. On validation data "
            f"train.learning_rate={best:g} did better."
        )
