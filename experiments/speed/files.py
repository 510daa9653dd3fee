"""Writes the CIFAR-10 sample in the forms that users keep images in."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def image_folder(arrays, root):
    for part in ("train", "test"):
        for row, (x, y) in enumerate(zip(arrays[f"x_{part}"], arrays[f"y_{part}"], strict=True)):
            (folder := root / part / str(y)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(x).save(folder / f"{row:05}.png")


def tfds_set(arrays, root):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    features = {
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    splits = {
        part: enumerate(
            [
                {"image": x, "label": int(y)}
                for x, y in zip(arrays[f"x_{part}"], arrays[f"y_{part}"], strict=True)
            ]
        )
        for part in ("train", "test")
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "sample",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        splits,
        data_dir=root,
        file_format="array_record",
    )


def main(source, root):
    root, arrays = Path(root), dict(np.load(source))
    few = arrays | {name: arrays[name][:64] for name in ("x_test", "y_test")}
    image_folder(few, root / "images")
    tfds_set(few, root / "tfds")
    for count in (1, 10_000):
        rows = np.arange(count) % len(arrays["y_test"])
        test = {name: arrays[name][rows] for name in ("x_test", "y_test")}
        np.savez(root / f"{count}.npz", **test)
        image_folder(test | {"x_train": [], "y_train": []}, root / str(count))
    (root / "done").touch()
    print("{}")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
