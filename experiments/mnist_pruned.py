"""The 784-20-20-10 student grown wide and then pruned, with a CNN teacher and without."""

from experiments import common

WIDTHS = (96, 48, 32, 24, 20)
EPOCHS = (20, 15, 15, 20, 90)
TEACHER = {
    "model": "resnet8",
    "train": {
        "epochs": 4,
        "batch_size": 128,
        "learning_rate": 5e-3,
        "schedule": "cosine",
        "warmup_epochs": 0.5,
        "augment": {"crop": 0.75},
        "evaluate_every": 4,
    },
}
ALONE = {"loss": {"hard_weight": 1, "soft_weight": 0}, "train.augment.views": None}


def pruned(root, changes):
    student = {"model": "mlp", "options": {"hidden": [WIDTHS[0]] * 2}}
    for width, next_width, epochs in zip(WIDTHS, (*WIDTHS[1:], None), EPOCHS, strict=True):
        own = {"student": student, "train.epochs": epochs, "train.evaluate_every": epochs}
        summary = common.train("mnist_best", root / str(width), changes | own)
        weights = str(root / str(width) / "student")
        student = {"from_teacher": {"hidden": next_width, "weights": weights}}
    return summary


def main():
    parser = common.parser(__doc__, "mnist_pruned", data="mnist.npz")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    root, table = given.workdir.absolute(), []
    shared = {"data.source": given.data, "data.validation": 5000, "baseline": False}
    first = common.train(
        "mnist_best", root / "cnn", shared | {"teacher": TEACHER, "train.epochs": 1}
    )
    shared |= {"teacher": {"weights": str(root / "cnn/teacher")}, "train.augment.views": 15}
    results = {"the CNN teacher": [first["teacher"]]}
    for side, changes in ("taught", shared), ("alone", shared | ALONE):
        results[f"pruned, {side}"] = [
            pruned(root / f"{side}-{seed}", changes | {"seed": seed})["student"]
            for seed in range(given.seeds)
        ]
    for name, runs in results.items():
        scores = ([run[f"{split}_accuracy"] for run in runs] for split in ("validation", "test"))
        table.append([name, *map(common.spread, scores)])
    common.print_table(["model", "validation", "test"], table)


if __name__ == "__main__":
    main()
