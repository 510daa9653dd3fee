"""A small ResNet on full CIFAR-10: alone, with logits, and with logits and features."""

from experiments import common

FEATURES = [{"student": name, "teacher": name} for name in ("layer2", "layer3")]
# Unit vectors' mean squared difference is about 2 / channels, hence the large feature weights.
LOSSES = [
    {
        "temperature": temperature,
        "hard_weight": hard,
        "soft_weight": soft,
        "feature_weight": weight,
        "features": FEATURES,
    }
    for temperature, hard, soft, feature in ((4, 0.1, 0.9, 100), (2, 0.5, 0.5, 70))
    for weight in (0, feature)
]
FITNET = [pair | {"loss": "fitnet"} for pair in FEATURES]
LOSSES.append(LOSSES[-1] | {"feature_weight": 30, "features": FITNET})


def main():
    arguments = common.parser(
        __doc__, "cifar10-features", data="CIFAR-10", teacher="cifar10-resnet56.th"
    ).parse_args()
    changes = {
        "data.source": arguments.data,
        "data.validation": 2000,
        "teacher.weights": arguments.teacher,
        "student.model": "resnet8",
        "train.epochs": 9,
        "train.evaluate_every": 3,
        "train.augment.views": 3,
    }
    common.sweep("cifar10", arguments.workdir, changes, {"loss": LOSSES}, [0])


if __name__ == "__main__":
    main()
