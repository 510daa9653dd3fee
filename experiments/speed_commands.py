"""Times every command, and `kdjax.load`, on each kind of data. No time depends on accuracy."""

import csv
import itertools
import pickle
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

from experiments import common
from experiments.speed import files

LOAD = """
import pickle, sys, kdjax
with open(sys.argv[2], "rb") as file:
    kdjax.load(sys.argv[1])(pickle.load(file)).block_until_ready()
"""
BRIEF = {"train.steps": 10, "baseline": False, "confirm": False, "teacher.min_accuracy": 0}


def images(data, folder, count):
    arrays = np.load(data / "cifar10-sample.npz")
    x, y = (np.resize(a := arrays[f"{n}_train"], (count, *a.shape[1:])) for n in "xy")
    x[:, 0, 0, 0] = np.arange(count) // len(arrays["y_train"])  # so that none is a copy
    half = count // 2
    parts = {"x_train": x[:half], "y_train": y[:half], "x_test": x[half:], "y_test": y[half:]}
    files.image_folder(parts, folder)
    return folder, folder, x


def texts(data, folder, count):
    with (data / "banking77/train.csv").open(encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    rows = itertools.cycle(np.random.default_rng(0).permutation(rows).tolist())
    rows = [(f"{text} {n}", len(label) % 4) for n, (text, label) in zip(range(count), rows)]  # noqa: B905
    return *[_written(folder, ["text", "label"], rows)] * 2, [text for text, _ in rows]


def table(data, folder, count):
    random = np.random.default_rng(0)
    numbers = {f"n{n}": random.normal(size=count).round(6).tolist() for n in range(15)}
    words = {f"c{n}": random.choice(list("abcdefg"), count).tolist() for n in range(5)}
    columns = numbers | words | {"label": random.choice(["no", "yes"], count).tolist()}
    return *[_written(folder, columns, zip(*columns.values(), strict=True))] * 2, columns


def language(data, folder, count):
    words = (data / "wikitext2/test.txt").read_text(encoding="utf-8").split(" ")[:count]
    for name, part in ("train", words[: count // 2]), ("test", words[count // 2 :]):
        (folder / f"{name}.txt").write_text(" ".join(part), "utf-8")
    return folder, None, [" ".join(words[n : n + 20]) for n in range(0, count, 200)]


def _written(folder, headings, rows):
    with (path := folder / "data.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([headings, *rows])
    return path


TINY = {"weights": "hf:google/bert_uncased_L-2_H-128_A-2", "finetune": "head"}
# What writes the data, its two sizes, the config and changes to it, and the export's format.
KINDS = {
    "images": (
        images,
        (200, 20_000),
        "digits",
        {"teacher": {"model": "resnet8", "train": {"steps": 10}}, "student": {"model": "resnet8"}},
        "onnx",
    ),
    "texts": (texts, (200, 50_000), "text", {"teacher": TINY, "data.labelled": 100}, "onnx"),
    "rows": (table, (200, 200_000), "table", {"teacher.train.steps": 10}, "onnx"),
    "words": (
        language,
        (400, 20_000),
        "language_model",
        {"teacher.finetune": False, "train.batch_size": 1},
        "huggingface",
    ),
}


def seconds(data, kind, count, rounds):
    """Of each command, as the median of some rounds after one that fills the caches."""
    write, _, config, changes, form = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        source, inputs, batch = write(data, folder, count)
        run, out, given = (Path(scratch, name) for name in ("run", "out", "batch"))
        given.write_bytes(pickle.dumps(batch))
        changes = changes | BRIEF | {"data.source": source, "workdir": run}
        train = ["train", "--config", config, *common.assignments(changes)]
        export = ["export", model := run / "student", "--format", form, "--output", out / "model"]
        commands = {
            "train --dry-run": [*train, "--dry-run"],
            "train": train,
            "evaluate": ["evaluate", model, "--data", source],
            "predict": inputs and ["predict", model, inputs],
            "export": export,
            "export --int8": form == "onnx" and [*export, "--int8", "--data", source],
            "compare": ["compare", run, "--output", out / "page.html"],
        }
        calls = {name: line and ["-m", "kdjax", *line] for name, line in commands.items()}
        calls["kdjax.load"] = ["-c", LOAD, model, given]
        times = {name: [] for name in calls}
        for _ in range(1 + rounds):
            shutil.rmtree(run, ignore_errors=True)
            for name in filter(calls.get, calls):
                shutil.rmtree(out, ignore_errors=True)
                times[name].append(common.timed(*calls[name], allocator={}).seconds)
    return {name: f"{statistics.median(x[1:]):.1f}" if x else "" for name, x in times.items()}


def main():
    parser = common.parser(__doc__, "commands", data="the folder of real data that the tests use")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    found = {
        f"{count:,} {kind}": seconds(Path(given.data), kind, count, given.rounds)
        for kind in given.only
        for count in KINDS[kind][1]
    }
    rows = [[name, *times.values()] for name, times in found.items()]
    common.print_table(["seconds", *next(iter(found.values()))], rows)
    common.print_versions()


if __name__ == "__main__":
    main()
