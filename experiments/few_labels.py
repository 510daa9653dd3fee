"""Runs the `few_labels` config on jobs of 200 labels and some thousands of other images."""

import gzip
from pathlib import Path

import numpy as np

from experiments import common


def fashion(folder, file):
    """2,400 training and 1,000 test images, from the original IDX files."""

    def read(name, header):
        return np.frombuffer(gzip.decompress(Path(folder, name).read_bytes())[header:], np.uint8)

    arrays = {}
    for part, prefix, count in ("train", "train", 2400), ("test", "t10k", 1000):
        arrays[f"x_{part}"] = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:count]
        arrays[f"y_{part}"] = read(f"{prefix}-labels-idx1-ubyte.gz", 8)[:count]
    np.savez(file, **arrays)
    return file


def twenty_classes(folder, root):
    """Every fifth class of CIFAR-100, with 120 training and 50 test images of each."""
    for part, count in ("train", 120), ("test", 50):
        for source in sorted(Path(folder, part).iterdir())[::5]:
            (target := root / part / source.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(source.iterdir())[:count]:
                if not (target / file.name).exists():
                    (target / file.name).write_bytes(file.read_bytes())
    return root


def main():
    parser = common.parser(__doc__, "few_labels")
    parser.add_argument("--cifar10", help="cifar10-sample.npz")
    parser.add_argument("--cifar100", help="a folder of train/CLASS and test/CLASS")
    parser.add_argument("--fashion", help="a folder of Fashion-MNIST's IDX files")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    (root := given.workdir.absolute()).mkdir(parents=True, exist_ok=True)
    sources = {
        "cifar10": given.cifar10,
        "cifar100": given.cifar100 and twenty_classes(given.cifar100, root / "twenty"),
        "fashion": given.fashion and fashion(given.fashion, root / "fashion.npz"),
    }
    jobs = {name: {"data.source": x, "data.labelled": 200} for name, x in sources.items() if x}
    common.compare_roles("few_labels", jobs, root, given.seeds)


if __name__ == "__main__":
    main()
