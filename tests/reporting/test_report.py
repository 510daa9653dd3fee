import csv
import html.parser
import io
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image

import kdjax
from kdjax import sweep
from kdjax.reporting import ranking
from tests import helpers

NAMES = ["<b id=ours>bold</b>", "a & b", "[red]猫[/red]", "{{ 7 * 7 }}", *"456789"]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())


def opened_in_chromium(file, scratch):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom --window-size=1100,900"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    paths = [
        f"--user-data-dir={scratch}/profile",
        f"--screenshot={scratch}/page.png",
        file.as_uri(),
    ]
    shown = subprocess.run(
        [browser, *flags.split(), *paths], capture_output=True, text=True, check=True, timeout=120
    )
    assert len(Image.open(scratch / "page.png").convert("RGB").getcolors(2**24)) > 100
    return Page(shown.stdout)


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_the_report_opens_and_users_text_stays_text(kind, config, tmp_path):
    config["data"]["classes"], config["baseline"] = NAMES, True
    if kind == "run":
        kdjax.distill(config)
    else:
        config["sweep"] = {"grid": {"loss.temperature": [1, 4], "loss.hard_weight": [0.2, 0.8]}}
        assert sweep.main(["--config", str(helpers.saved(config, tmp_path / "c.yaml"))]) == 0
    page = opened_in_chromium(tmp_path / "run/report.html", tmp_path)
    tags = [tag for tag, _ in page.tags]
    assert set(NAMES) <= set(page.text)
    assert not any(
        found.get("id") == "ours" or {"src", "href"} & set(found) for _, found in page.tags
    )
    assert "script" not in tags
    assert tags.index("h1") < tags.index("table")
    assert tags.count("svg") == 8
    assert sum(found.get("class") == "drawn student" for _, found in page.tags) == 10 + 10 * 10
    assert {"digits.npz", "301 examples, from x_test", "mlp {hidden: [16]}"} <= {*page.text}
    assert sum("--heat" in found.get("style", "") for _, found in page.tags) == (
        4 if kind == "sweep" else 0
    )


def test_each_colour_means_one_thing():
    sheet = (helpers.ROOT / "kdjax/reporting/templates/report.css").read_text()
    rules = re.findall(r"(?m)^(.*) \{ --colour: (#\w+); \}", sheet)
    assert len({colour for _, colour in rules}) == len(rules) == 9
    assert not any("," in selector for selector, _ in rules)


def test_csv_cells_are_never_formulas():
    entries = [
        ranking.Entry("1", {"=key": value}, False, "finished", [0.5], [0.5])
        for value in ("=1+1", " @a", -2)
    ]
    heading, *rows = csv.reader(io.StringIO(ranking.to_csv(entries)))
    assert [row[3] for row in (heading, *rows)] == ["'=key", "'=1+1", "' @a", "-2"]
