"""`hf:` sources, against a mock Hub."""

import json
import os
import subprocess
import sys

import datasets
import pytest

from tests import helpers
from tests.data.mock_hub import serve_hub

# The libraries read HF_ENDPOINT when they are imported, so this needs a process of its own.
CLIENT = """
import json, sys

port, *names = sys.argv[1:]
results = {"blocked": []}

def block_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments[:2] if event == "socket.getaddrinfo" else arguments[1]
        if address != ("127.0.0.1", int(port)):
            results["blocked"].append(str(address))
            raise OSError("not the mock")

sys.addaudithook(block_other_hosts)

from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.sources import read_source
from kdjax.tasks import find_task

for name in names:
    try:
        contents = read_source(DataConfig(source=name), find_task("classification"))
        sizes = {split: len(examples) for split, examples in contents.splits.items()}
        results[name] = [contents.task.names, sizes]
    except KdjaxError as error:
        results[name] = str(error)
print(json.dumps(results))
"""
CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: small/train-*}]
- config_name: large
  data_files: [{split: train, path: large/train-*}]
---
"""
SOURCES = {
    "plain": "hf:org/reviews",
    "revision": "hf:org/reviews@v1",
    "subset": "hf:org/suite/large@main",
    "no subset": "hf:org/suite",
    "unknown subset": "hf:org/suite/huge",
    "unknown revision": "hf:org/reviews@v9",
    "unknown name": "hf:org/absent",
    "script": "hf:org/scripted",
    "malformed": "hf:csv",
}


def write_split(directory, split, labels):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"])
    )
    texts = [f"this is {split} sentence {index}" for index in range(len(labels))]
    dataset = datasets.Dataset.from_dict({"text": texts, "label": labels}, features)
    dataset.to_parquet(directory / f"{split}-00000-of-00001.parquet")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_split(root / "org/reviews/main/data", "train", [0, 1] * 4)
    write_split(root / "org/reviews/main/data", "validation", [0, 1])
    write_split(root / "org/reviews/main/data", "test", [-1] * 3)
    write_split(root / "org/reviews/v1/data", "train", [0, 1] * 2)
    write_split(root / "org/suite/main/small", "train", [0, 1])
    write_split(root / "org/suite/main/large", "train", [0, 1] * 5)
    (root / "org/suite/main/README.md").write_text(CARD)
    (root / "org/scripted/main").mkdir(parents=True)
    (root / "org/scripted/main/scripted.py").write_text(f"open({str(root / 'ran')!r}, 'w')")

    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and not name.lower().endswith("_proxy")
    }
    with serve_hub(root) as port:
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{port}"
        environment["HF_HOME"] = str(tmp_path_factory.mktemp("home"))
        environment["PYTHONPATH"] = str(helpers.ROOT)
        # In `root`, org/reviews is also a local directory, which must not be read.
        command = [sys.executable, "-c", CLIENT, str(port), *SOURCES.values()]
        process = subprocess.run(
            command, cwd=root, env=environment, capture_output=True, text=True, timeout=300
        )
    assert process.returncode == 0, process.stderr
    by_source = json.loads(process.stdout)
    by_case = {case: by_source[source] for case, source in SOURCES.items()}
    return by_case | {"blocked": by_source["blocked"], "script ran": (root / "ran").exists()}


def test_a_name_a_revision_and_a_subset_select_the_data(results):
    assert results["plain"] == [["yes", "no"], {"train": 8, "validation": 2}]
    assert results["revision"] == [["yes", "no"], {"train": 4}]
    assert results["subset"] == [["yes", "no"], {"train": 10}]


def test_errors_name_the_cause(results):
    assert "['small', 'large']" in results["no subset"]
    assert "['small', 'large']" in results["unknown subset"]
    assert "Revision 'v9' doesn't exist" in results["unknown revision"]
    assert "doesn't exist on the Hub" in results["unknown name"]
    assert "write hf:ORG/NAME" in results["malformed"]


def test_no_script_runs_and_no_other_host_is_contacted(results):
    assert "runs no dataset script" in results["script"]
    assert not results["script ran"]
    assert results["blocked"] == []
