"""Peak memory when streaming a folder of images and one ten times its size."""

import tempfile
from pathlib import Path

from experiments import common
from kdjax.data.images import find_images


def link_subset(source, target, every):
    for part in ("train", "test"):
        for file in find_images(source / part)[::every]:
            link = target / part / file.parent.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())


def main():
    arguments = common.parser(
        __doc__, "streaming-memory", data="CIFAR-10 as train/ and test/ folders"
    ).parse_args()
    changes = {
        "data.memory_gb": 0,
        "data.image_size": 96,
        "teacher": {"model": "mlp", "input_size": 16, "train": {"epochs": 1}},
        "student": {"model": "mlp", "input_size": 8},
        "train": {"epochs": 1},
        "baseline": False,
    }
    table = []
    for every in (20, 2):
        with tempfile.TemporaryDirectory() as scratch:
            link_subset(Path(arguments.data), Path(scratch, "data"), every)
            overrides = common.assignments(
                changes | {"data.source": f"{scratch}/data", "workdir": f"{scratch}/run"}
            )
            process = common.timed(
                "-m", "kdjax.train", "--config", "digits", *overrides, KDJAX_CACHE=scratch
            )
        images = 60_000 // every
        table.append(
            [f"{images:,}", f"{images * 96 * 96 * 3 / 2**30:.2f}", f"{process.peak_gb:.2f}"]
        )
    common.print_table(["images", "decoded, GB", "peak memory, GB"], table)


if __name__ == "__main__":
    main()
