"""Fills the published CIFAR-100 table: three pairs, each method, 240 epochs. It needs a GPU.

Run it again to continue. A teacher is trained first unless --teachers holds NAME.pth for it.
"""

from pathlib import Path

import kdjax
from experiments import common
from kdjax.config.loading import parse_override
from kdjax.reporting.metrics import read_rows


def method_name(loss):
    name = loss["features"][0]["loss"] if "features" in loss else loss.get("soft", "kl")
    return name + " + standardisation" * loss.get("standardize", False)


def pair_column(student, arguments):
    name, workdir = f"cifar100_{student}", arguments.workdir / student
    config = kdjax.load_config(name)
    changes = {"data.source": arguments.data} | dict(map(parse_override, arguments.overrides))
    released = Path(arguments.teachers or workdir, f"{config.teacher.model}.pth")
    if arguments.teachers and released.exists():
        changes["teacher.weights"] = released

    def last_and_best(folder, role):
        scores = [row["test_accuracy"] for row in read_rows(folder) if row["stage"] == role]
        return f"{100 * scores[-1]:.2f} / {100 * max(scores):.2f}"

    first = workdir / "kl"
    teacher = common.train(name, first, changes)["teacher"]
    column = {
        "teacher": f"{100 * teacher['test_accuracy']:.2f}",
        "alone": last_and_best(first, "baseline"),
    }
    column["kl"] = last_and_best(first, "student")
    changes |= {"teacher.weights": first / "teacher", "baseline": False}
    for loss in config.sweep.grid["loss"][1:]:
        folder = workdir / method_name(loss).replace(" ", "")
        common.train(name, folder, changes | {"loss": loss})
        column[method_name(loss)] = last_and_best(folder, "student")
    return column


def main():
    parser = common.parser(__doc__, "cifar100-table")
    parser.add_argument("--data", default="tfds:cifar100")
    parser.add_argument("--teachers", help="a folder of released checkpoints")
    parser.add_argument("--students", nargs="+", default=["resnet20", "resnet8x4", "wrn_16_2"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    columns = [pair_column(student, arguments) for student in arguments.students]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    common.print_table(["last / best epoch", *arguments.students], rows)


if __name__ == "__main__":
    main()
