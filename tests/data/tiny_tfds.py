"""Prepares `tiny_digits` with real TFDS from a .npz file, then runs the train command on it.

Any attempt to use the network fails. Usage: python -m tests.data.tiny_tfds FILE ARGUMENT...
"""

import pathlib
import sys


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("tried the network", file=sys.stderr)
        raise OSError("no network")


def main(file, *arguments):
    sys.addaudithook(refuse_network)
    import numpy as np
    import tensorflow_datasets as tfds

    from kdjax import train

    class TinyDigits(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "picture": tfds.features.Image(shape=(28, 28, 1)),
                "digit": tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("picture", "digit"),
            )

        def _split_generators(self, dl_manager):
            arrays = np.load(file)
            x, y = arrays["x_train"], arrays["y_train"]
            return {
                "train": self._generate_examples(x[:301], y[:301]),  # as many as the test split
                "val": self._generate_examples(x[301:400], y[301:400]),
                "unlabelled": self._generate_examples(x[400:], np.full(203, -1)),
                "test": self._generate_examples(arrays["x_test"], arrays["y_test"]),
            }

        def _generate_examples(self, images, labels):
            for row, (x, y) in enumerate(zip(images, labels, strict=True)):
                yield row, {"picture": x[..., None], "digit": int(y)}

    # As in a bucket, pathlib finds none of the set's files.
    glob = pathlib.Path.glob
    pathlib.Path.glob = lambda path, name, **more: (
        [] if "record" in name else glob(path, name, **more)
    )
    sys.exit(train.main(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
