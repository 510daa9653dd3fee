"""Prepares TFDS's own fashion_mnist from local IDX files, with no download, and distils on it."""

import gzip
from pathlib import Path
from unittest import mock

import tensorflow_datasets as tfds

import kdjax
from experiments import common


def main():
    arguments = common.parser(
        __doc__, "tfds-fashion", idx="the folder of the four *-ubyte.gz files"
    ).parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)

    def unpack(manager, urls):
        paths = {key: arguments.workdir / Path(url).stem for key, url in urls.items()}
        for path in paths.values():
            path.write_bytes(gzip.decompress(Path(arguments.idx, f"{path.name}.gz").read_bytes()))
        return paths

    changes = {"data.source": "tfds:fashion_mnist", "teacher.train.epochs": 2, "train.epochs": 3}
    with mock.patch.object(tfds.download.DownloadManager, "download_and_extract", unpack):
        kdjax.distill(
            "digits", common.assignments(changes | {"workdir": arguments.workdir / "run"})
        )


if __name__ == "__main__":
    main()
