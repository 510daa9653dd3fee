"""What reaches the terminal."""

import logging
import types
import unicodedata

import hypothesis
from hypothesis import strategies as st

from kdjax import KdjaxError
from kdjax.errors import abridge
from kdjax.reporting import console, tables

CLEAR_SCREEN = "yes\x1b[2J"


def test_users_text_is_escaped_in_lines_tables_notices_and_errors(capsys):
    console.console().print(CLEAR_SCREEN)
    tables.print_cells([["class"], [CLEAR_SCREEN]])
    with console.showing_notices():
        logging.getLogger("kdjax.data").warning(CLEAR_SCREEN)
    printed = capsys.readouterr().out + str(KdjaxError(CLEAR_SCREEN))
    assert (printed.count(r"yes\x1b[2J"), "\x1b" in printed) == (4, False)


@hypothesis.given(st.lists(st.text(), max_size=3))
def test_a_list_of_users_values_has_no_control_characters(values):
    assert "Cc" not in map(unicodedata.category, abridge(values))


def test_the_speed_leaves_compiling_out(monkeypatch, capsys):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    timetable = types.SimpleNamespace(steps_per_epoch=100, train=types.SimpleNamespace(epochs=1))
    learner = types.SimpleNamespace(tally=types.SimpleNamespace(latest={}), timetable=timetable)
    with console.Progress("student", steps=100, batch_size=32) as progress:
        # The first and the fourth step compile.
        for step, seconds in enumerate([60, 0.5, 0.5, 40], start=1):
            clock.now += seconds
            progress.stepped(step, [learner])
    assert capsys.readouterr().out.splitlines() == [
        "student: epoch 1/1  compiling",
        "student: epoch 1/1  64 examples/s  0:00:48 left",
    ]
