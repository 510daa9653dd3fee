"""How often the verdict is "helped" when the teacher adds nothing, and when it adds much.

Every contest is a confirmed run: an MLP on a sample of MNIST, or BERT-Tiny on one of SST-2. Run
it again to continue.
"""

import collections
import contextlib
import io
import itertools
from pathlib import Path

import numpy as np

import kdjax
from experiments import common

MLP = {"model": "mlp", "options": {"hidden": [32]}}
BERT_TINY = {"weights": "hf:google/bert_uncased_L-2_H-128_A-2"}
RATES = {"sgd": (0.001, 0.05, 0.2), "adamw": (1e-4, 1e-3, 1e-2), "muon": (3e-4, 3e-3, 2e-2)}
SIZES = ((200, 20_000), (200, 0), (1000, 4000), (5000, 0))  # labelled, unlabelled
CLASS_FREQUENCIES = {
    "even": [1] * 10,
    "long tail": 0.7 ** np.arange(10),
    "97:3": [0] * 4 + [97, 0, 0, 0, 0, 3],
}
# What the student gets in place of a teacher's knowledge.
NULL_LOSSES = {
    "its own twin": {},
    "its own twin, T 1": {"temperature": 1},
    "a larger step": {"hard_weight": 4, "soft_weight": 1e-6},
    "a slightly larger step": {"hard_weight": 1.7, "soft_weight": 1e-6},
}


def write_digits(mnist, size, frequencies, seed, path):
    """Writes a sample with these class frequencies, and returns its training example count."""
    random, frequencies = np.random.default_rng(seed), np.array(frequencies) / np.sum(frequencies)
    digits = np.flatnonzero(frequencies)

    def sample_rows(split, *counts):
        pools = [random.permutation(np.flatnonzero(mnist[f"y_{split}"] == d)) for d in digits]
        ends = np.rint(np.cumsum([0, *counts])[:, None] * frequencies[digits]).astype(int)
        return [
            np.concatenate([pool[a:b] for pool, a, b in zip(pools, start, end, strict=True)])
            for start, end in itertools.pairwise(ends)
        ]

    labelled, unlabelled = sample_rows("train", *size)
    (test,) = sample_rows("test", 1000 / frequencies.max())
    if np.ptp(frequencies) == 0:
        test = np.arange(10_000)
    arrays = {"x_unlabelled": mnist["x_train"][unlabelled]} if len(unlabelled) else {}
    for split, rows in (("train", labelled), ("test", test)):
        arrays[f"x_{split}"] = mnist[f"x_{split}"][rows]
        arrays[f"y_{split}"] = np.searchsorted(digits, mnist[f"y_{split}"][rows])
    np.savez(path, **arrays)
    return len(labelled) + len(unlabelled)


def configure_digits(mnist, directory, seed, optimizer, rate, size, balance, student, steps):
    """Returns a config whose teacher is the student's twin, trained on the labels alone."""
    directory.mkdir(parents=True, exist_ok=True)
    source = directory / "data.npz"
    example_count = write_digits(mnist, size, CLASS_FREQUENCIES[balance], seed, source)
    epochs = max(steps // 120, round(steps / -(-example_count // 128)))
    train = {"optimizer": optimizer, "learning_rate": rate, "batch_size": 128}
    train |= {"epochs": epochs, "evaluate_every": epochs}
    return configure_twin({"source": str(source)}, student, train)


def configure_twin(data, student, train):
    teacher = student | {"train": train, "min_accuracy": 0, "finetune": "weights" in student}
    return {"data": data, "teacher": teacher, "student": student, "train": train}


def list_contests(data_directory, root, first_seed):
    """Yields each contest's group, description and config, which lacks a seed and a workdir."""
    mnist = dict(np.load(data_directory / "mnist.npz"))
    random, seeds = np.random.default_rng(first_seed), itertools.count(first_seed)

    def configure(optimizer, rate, size, balance, student=MLP, steps=300):
        seed, setting = next(seeds), (optimizer, rate, size, balance)
        config = configure_digits(mnist, root / str(seed), seed, *setting, student, steps)
        return setting, config | {"seed": seed}

    def draw_setting(balances):
        optimizer = str(random.choice(list(RATES)))
        size = SIZES[random.integers(len(SIZES))]
        return optimizer, float(random.choice(RATES[optimizer])), size, str(random.choice(balances))

    # One has seen all of MNIST's labels, as a pretrained teacher has seen much else. The other
    # has seen 100, and is a pretrained student.
    changes = {"data.source": data_directory / "mnist.npz", "baseline": False}
    common.train("mnist", root / "teacher", changes | {"train.steps": 1})
    brief = {"teacher": MLP | {"train": {"steps": 100}}, "data.labelled": 100, "data.limit": 100}
    common.train("digits", root / "pretrained", changes | brief | {"train.epochs": 1})
    good_teacher = {"teacher": {"weights": str(root / "teacher/teacher")}}
    pretrained = {"weights": str(root / "pretrained/teacher")}

    for name, loss in NULL_LOSSES.items():
        for _ in range(7):
            setting, config = configure(*draw_setting(["even", *CLASS_FREQUENCIES]))
            yield f"a new MLP: {name}", setting, config | {"loss": loss}
        for _ in range(2):
            setting, config = configure(*draw_setting(["even", "long tail"]), pretrained)
            yield f"a pretrained MLP: {name}", setting, config | {"loss": loss}
        seed, rate = next(seeds), float(random.choice([3e-5, 1e-4, 4e-4]))
        data = {"source": str(data_directory / "sst2"), "labelled": 300, "limit": 1200}
        train = {"epochs": 4, "batch_size": 32, "learning_rate": rate, "schedule": "linear"}
        config = configure_twin(data | {"seed": seed}, BERT_TINY, train)
        yield f"BERT-Tiny: {name}", ("adamw", rate), config | {"loss": loss, "seed": seed}

    settings = [(optimizer, rate) for optimizer in RATES for rate in RATES[optimizer]]
    for optimizer, rate in [*settings, ("adam", 1e-3)]:
        setting, config = configure(optimizer, rate, SIZES[0], "even", steps=600)
        yield "a new MLP: a good teacher", setting, config | good_teacher


def main():
    parser = common.parser(__doc__, "calibration", data="the directory of mnist.npz and sst2/")
    parser.add_argument("--first-seed", type=int, default=2000, help="another gives other contests")
    arguments = parser.parse_args()
    root, counts = arguments.workdir.absolute(), collections.defaultdict(collections.Counter)
    for group, setting, config in list_contests(Path(arguments.data), root, arguments.first_seed):
        workdir = root / str(config["seed"]) / "run"
        with contextlib.redirect_stdout(io.StringIO()):
            entry = kdjax.distill(config | {"workdir": str(workdir), "confirm": True})["student"]
        counts[group.partition(": ")[2]][entry["verdict"]] += 1
        gap = f"{100 * entry['gap']:+.2f} ± {100 * entry['noise']:.2f}"
        print(config["seed"], group, *setting, entry["verdict"], gap, sep=" | ", flush=True)

    verdicts = ("helped", "unclear", "hurt", "unconfirmed")
    rows = [[group, *(counts[group][verdict] for verdict in verdicts)] for group in counts]
    common.print_table(["the student gets", *verdicts], rows)


if __name__ == "__main__":
    main()
