"""Every method at its published weights, on one short schedule and a sample of CIFAR-10."""

import kdjax
from experiments import common
from experiments.cifar100_table import method_name

EPOCHS = 6


def shortened(loss):
    """The 20-epoch ramps of a 240-epoch run become half an epoch."""
    ramp = {"epochs": EPOCHS / 12, "per": "step"}
    return {
        key: value | ramp if key.endswith("_weight") and isinstance(value, dict) else value
        for key, value in loss.items()
    }


def main():
    arguments = common.parser(
        __doc__, "cifar10-methods", data="cifar10-sample.npz", teacher="cifar10-resnet56.th"
    ).parse_args()
    losses = [shortened(loss) for loss in kdjax.load_config("cifar100_resnet20").sweep.grid["loss"]]
    losses += [losses[0] | {"soft": name} for name in ("reverse_kl", "jsd")]
    changes = {
        "data.source": arguments.data,
        "data.validation": 416,
        "teacher.weights": arguments.teacher,
        "student.model": "resnet8",
        "train.epochs": EPOCHS,
        "train.batch_size": 64,
        "train.evaluate_every": EPOCHS,
        "train.augment.views": None,
    }
    ranking = common.sweep("cifar10", arguments.workdir / "sweep", changes, {"loss": losses}, [0])
    names = {f"{number:02}": method_name(loss) for number, loss in enumerate(losses, start=1)}
    scores = {names.get(row["member"], "no teacher"): row["test_mean"] for row in ranking}

    # These two change the data or the teacher, so they cannot share the others' batches.
    teacher = {"weights": str(arguments.workdir / "sweep/teachers/1/teacher")}
    pupil = {"weights": str(arguments.workdir / "sweep/student")}
    others = {
        "function matching": {
            "loss.hard_weight": 0,
            "loss.temperature": 1,
            "train.augment.mixup": 1,
            "train.augment.cutmix": 1,
        },
        "kl from an ensemble": {"teacher": {"ensemble": [teacher, pupil]}},
    }
    for name, own in others.items():
        summary = common.train(
            "cifar10",
            arguments.workdir / name.replace(" ", "-"),
            changes | own | {"baseline": False},
        )
        scores[name] = summary["student"]["test_accuracy"]
    common.print_table(
        ["method", "test accuracy"],
        [[name, f"{100 * float(score or 'nan'):.1f}"] for name, score in scores.items()],
    )


if __name__ == "__main__":
    main()
