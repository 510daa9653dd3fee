"""Is a soft weight of 0.9 worse than 0.5 on CIFAR-100? On a schedule that two cores can finish.

A fifth of the training images, a fine-tuned ResNet-18 at 64 pixels, and a ResNet-8 at 16.
"""

import numpy as np

from experiments import common
from kdjax.config.schema import DataConfig
from kdjax.data.sources import divide, read_source
from kdjax.data.splitting import Splitter
from kdjax.tasks.classification import Classification


def main():
    arguments = common.parser(__doc__, "cifar100-weights", data="CIFAR-100").parse_args()
    config = DataConfig(source=arguments.data)
    full, subset = (
        divide(read_source(config, Classification), config),
        arguments.workdir / "subset.npz",
    )
    subset.parent.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for part, amount in (("train", 11_000), ("test", 5000)):
        _, split = Splitter(config).hold_out(full.splits[part], amount, "subset")
        arrays |= {f"x_{part}": split.read(np.arange(len(split))), f"y_{part}": split.labels}
    np.savez(subset, **arrays)

    train = {"learning_rate": 1e-2, "schedule": "cosine", "warmup_epochs": 0.3, "batch_size": 64}
    changes = {
        "data": {"source": str(subset), "validation": 1000},
        "teacher.input_size": 64,
        "teacher.train": train | {"epochs": 3, "learning_rate": 2e-3, "augment": {"flip": True}},
        "student": {"model": "resnet8", "input_size": 16},
        "loss": {"temperature": 4, "hard_weight": "rest", "soft_weight": 0.5},
        "train": train
        | {"epochs": 6, "evaluate_every": 6, "augment": {"shift": 2, "flip": True, "views": 3}},
    }
    common.sweep(
        "folder",
        arguments.workdir / "sweep",
        changes,
        {"loss.soft_weight": [0.3, 0.5, 0.7, 0.9]},
        [0, 1, 2],
    )


if __name__ == "__main__":
    main()
