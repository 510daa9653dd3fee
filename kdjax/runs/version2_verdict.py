"""Reads the search behind a firm verdict that 0.2.0 stored, so that the verdict stands."""

import re
from collections.abc import Sequence

from kdjax.backends.hosts import on_lead
from kdjax.reporting.outcome import Finalist, Search, Setting, find_strongest
from kdjax.runs.contest import extend_seeds, read_finalist, read_score
from kdjax.runs.stage import Stage
from kdjax.runs.trials import Trials
from kdjax.runs.workdir import Workdir


def restore_search(directory: Workdir, trials: Trials, students: Sequence[Stage]) -> Search | None:
    """Returns the stored search of a firm verdict, which had three seeds and one length.

    It is None if the run has no such verdict, or has been lengthened since.
    """
    chosen_rates = directory.summary().get("student", {}).get("best_learning_rates")
    if directory.run_version > 2 or not chosen_rates:
        return None
    names = on_lead(lambda: [path.name for path in (directory.path / "confirm").glob("*")])
    matches = (re.fullmatch(r"\w+-rate(.+?)-seed\d+(-search)?", name) for name in names)
    rates = sorted({float(match[1]) for match in matches if match} | trials.find_given_rates())
    seeds = [stage.config.seed for stage in students]
    metric_key = students[0].data.task.metric_key(students[0].config.metric)

    validation: dict[str, dict[Setting, float]] = {}
    finalists: dict[str, list[Finalist]] = {}
    for role, chosen_rate in chosen_rates.items():
        validation[role], finalists[role] = {}, []
        for rate in sorted(rates, key=lambda rate: rate != chosen_rate):
            setting = trials.get_default_setting(role)._replace(rate=rate)
            if stages := trials.find_stored(role, setting, seeds, for_search=True):
                validation[role][setting] = read_score(stages, f"validation_{metric_key}")
            stages = trials.find_stored(role, setting, extend_seeds(seeds, 3))
            if stages and all(stage.is_finished for stage in stages):
                finalists[role].append(read_finalist(setting, stages))
            elif rate == chosen_rate:
                return None
    # Only the side that lost has the benefit of further rates.
    groups = [finalists[role][0].outcomes for role in finalists]
    leader = find_strongest(groups, students[0].data.test, metric_key)
    for role_finalists in finalists.values():
        if role_finalists[0].outcomes is leader:
            del role_finalists[1:]
    return Search(validation, finalists, dict.fromkeys(finalists, (rates[0], rates[-1])), rates)
