"""Runs a config with several seeds, each with a teacher of its own."""

from experiments import common
from kdjax.config.loading import parse_override

ROLES = ("teacher", "baseline", "student")


def main():
    parser = common.parser(__doc__, "seeds", config="a bundled config's name")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    changes = dict(map(parse_override, arguments.overrides))
    runs = [
        common.train(
            arguments.config,
            arguments.workdir / f"{arguments.config}-{seed}",
            changes | {"seed": seed},
        )
        for seed in range(arguments.seeds)
    ]
    accuracies = [common.spread([run[role]["test_accuracy"] for run in runs]) for role in ROLES]
    seconds = [f"{max(run[role]['train_seconds'] for run in runs):.0f}" for role in ROLES]
    common.print_table(["", *ROLES], [["test accuracy", *accuracies], ["longest, s", *seconds]])
    print("\nVerdicts:", *(run["student"].get("verdict") for run in runs))


if __name__ == "__main__":
    main()
