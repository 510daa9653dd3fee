"""The docs' examples run as they are written."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import helpers

PAGES = [helpers.ROOT / "README.md", *sorted((helpers.ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["config", "api"])
def test_the_reference_is_up_to_date(name):
    script = runpy.run_path(str(helpers.ROOT / f"docs/{name}_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


def images(folder, arrays):
    rows = np.flatnonzero(arrays["y_train"] < 2)
    for part, chosen in (("train", rows[:32]), ("test", rows[32:48])):
        helpers.write_images(
            folder / "images" / part, arrays["x_train"][chosen], arrays["y_train"][chosen]
        )
    for file in folder.glob("images/*/*/*.png"):  # black ink on nothing, as drawings come
        ink = Image.new("RGBA", (28, 28))
        ink.putalpha(Image.open(file))
        ink.save(file)


def texts(folder, arrays):
    labels = ["yes", "no"] * 20
    lines = [
        f"it was {'good' if x == 'yes' else 'bad'} on day {n},{x}" for n, x in enumerate(labels)
    ]
    (folder / "texts.csv").write_text("\n".join(["text,label", *lines]))


def table(folder, arrays):
    lines = [
        f"{n},{50 + n % 41}.5,{n % 7 or ''},{'AB'[n % 2]},{n % 41 + n % 7 > 22}" for n in range(400)
    ]
    (folder / "table.csv").write_text("\n".join(["id,mass,age,town,label", *lines]))


def prose(folder, arrays):
    (folder / "text.txt").write_text("".join(f"Lobster number {n} is red.\n" for n in range(170)))


JOBS = {"images": images, "text": texts, "tables": table, "language": prose}


@pytest.mark.parametrize("job", [*JOBS, None])
def test_the_examples_run(job, arrays, tmp_path, request):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{command}\n{result.stderr}"

    if job:
        request.getfixturevalue("hub")
        JOBS[job](tmp_path, arrays)
    else:
        run("kdjax", "train", "--config", "quickstart")
        summary = json.loads((tmp_path / "runs/quickstart/summary.json").read_text())
        assert summary["student"]["verdict"] == "helped"
    for page in [page for page in PAGES if (page.stem if page.stem in JOBS else None) == job]:
        script = ""
        for language, file, code in re.findall(
            r"(?s)```(bash|python)(?: file=(\S+))?\n(.*?)```", page.read_text()
        ):
            if file:
                (tmp_path / file).write_text(code)
            elif language == "bash":
                run("bash", "-ec", code)
            else:
                script += code
        run(sys.executable, "-c", script)
