"""The claims made for the reference MNIST recipe, each tried with three seeds, and half precision.

Nothing is selected here: every setting is given by a claim, and is trained on all 60,000 images.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

import kdjax
from experiments import common
from kdjax.reporting.metrics import read_rows


def q_for_log_q(student_logits, teacher_logits, temperature, *, where):
    """A fault seen in print: Σ p (log p − q) · T²."""
    log_p = jax.nn.log_softmax(teacher_logits / temperature)
    q = jax.nn.softmax(student_logits / temperature)
    rows = jnp.sum(jnp.exp(log_p) * (log_p - q), axis=-1)
    return temperature**2 * jnp.sum(rows, where=where) / jnp.maximum(where.sum(), 1)


def cubed(student_logits, teacher_logits, temperature, *, where):
    """Another: T³ for T²."""
    return temperature * kdjax.kl_div_loss(student_logits, teacher_logits, temperature, where=where)


def preset(name):
    return {"loss.preset": name, "loss.features": [{"student": "hidden2", "teacher": "hidden2"}]}


FALLING = {"schedule": "linear", "start": 0.7, "end": 0, "epochs": 10, "per": "epoch", "floor": 0.3}
RISING = {"schedule": "cosine", "start": 0.1, "end": 0.5}
SETTINGS = {
    "no teacher": {"loss.hard_weight": 1, "loss.soft_weight": 0},
    "the recipe": {},
    **{f"T {value}": {"loss.temperature": value} for value in (1, 3, 10)},
    **{f"hard {value}": {"loss.hard_weight": value} for value in (0.1, 0.5, 0.7, 0.9)},
    "q for log q": {"loss.soft": "experiments.mnist_claims:q_for_log_q"},
    "T cubed": {"loss.soft": "experiments.mnist_claims:cubed"},
    "rising soft weight": {"loss.hard_weight": "rest", "loss.soft_weight": RISING},
    "falling hard weight": {"loss.hard_weight": FALLING},
    **{name: preset(name) for name in ("large_gap", "similar", "little_data")},
    **{name: {"train.precision": name} for name in ("bfloat16", "float16")},
}


def main():
    arguments = common.parser(
        __doc__, "mnist-claims", data="mnist.npz", teacher="the teacher folder of a reference run"
    ).parse_args()
    shared = {
        "data.source": arguments.data,
        "teacher.weights": arguments.teacher,
        "baseline": False,
    }
    shared |= {"teacher.precision": "float32", "train.evaluate_every": 5}

    def row(name):
        folders = [arguments.workdir / f"{name.replace(' ', '-')}-seed{seed}" for seed in range(3)]
        runs = [
            common.train("mnist", folder, shared | SETTINGS[name] | {"seed": seed})
            for seed, folder in enumerate(folders)
        ]
        metrics = [read_rows(folder) for folder in folders]
        early = common.spread([rows[4]["test_accuracy"] for rows in metrics])
        final = common.spread([run["student"]["test_accuracy"] for run in runs])
        return [name, final, early, f"{metrics[0][-1]['loss']:.3g}"]

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # each run keeps one core busy
        table = list(pool.map(row, SETTINGS))
    common.print_table(["setting", "test accuracy", "after 5 epochs", "last loss, seed 0"], table)


if __name__ == "__main__":
    main()
