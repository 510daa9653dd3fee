import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.description import describe
from kdjax.data.images.files import read_image
from kdjax.data.images.pixels import Pixels
from tests import helpers
from tests.helpers import open_dataset

SPEC = Pixels(shape=(28, 28, 3))


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


def transparent(image, path):
    ink = Image.new("RGBA", image.size)  # black, and opaque where the picture is dark
    ink.putalpha(Image.fromarray(255 - np.asarray(image)))
    ink.save(path)


FORMS = {
    "rgb.png": lambda image, path: image.convert("RGB").save(path),
    "palette.gif": lambda image, path: image.convert("P").save(path),
    "rgba.png": transparent,
    "cmyk.JPG": lambda image, path: image.convert("CMYK").save(path, quality=100),
    "16-bit.png": lambda image, path: Image.fromarray(
        np.asarray(image).astype(np.uint16) * 257
    ).save(path),
    "16-bit.tiff": lambda image, path: Image.fromarray(
        np.asarray(image).astype(np.uint16) * 257
    ).save(path),
    "rotated.jpeg": rotated,
    "rotated.png": rotated,
    "wide.bmp": lambda image, path: image.crop((-6, 0, 34, 28)).save(path),
    "large.png": lambda image, path: image.resize((112, 112), Image.Resampling.LANCZOS).save(path),
}


@pytest.mark.parametrize("name", FORMS)
def test_images_as_they_really_come(name, arrays, tmp_path):
    digit = arrays["x_train"][0]
    FORMS[name](Image.fromarray(digit), tmp_path / name)
    error = np.abs(read_image(tmp_path / name, SPEC).astype(int) - digit[..., None])
    assert error.mean() < (3 if name == "large.png" else 0.5)


@pytest.fixture
def root(arrays, tmp_path):
    for part in ("train", "test"):
        names = ["café", "猫", "Zebra"]
        helpers.write_images(tmp_path / part, arrays[f"x_{part}"][:30], np.arange(30) % 3, names)
    return tmp_path


def test_stray_files_and_a_class_missing_from_one_split(root):
    clean = open_dataset(DataConfig(source=root))
    assert (clean.task.names, clean.modality.shape) == (("Zebra", "café", "猫"), (28, 28, 1))
    for stray in (
        ".DS_Store",
        "猫/._0.png",
        "猫/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "notes.txt",
    ):
        (root / "train" / stray).parent.mkdir(exist_ok=True)
        (root / "train" / stray).write_text("no image")
    (root / "test/café").rename(root / "test" / unicodedata.normalize("NFD", "café"))
    assert open_dataset(DataConfig(source=root)).fingerprint == clean.fingerprint

    shutil.rmtree(root / "test/Zebra")
    assert set(open_dataset(DataConfig(source=root)).test.labels) == {1, 2}


def test_which_split_is_which(root, arrays):
    assert sum(sizes(root / "train")[1].values()) == 30
    helpers.write_images(root / "val", arrays["x_test"][-20:], np.arange(20) % 2, ["Zebra", "café"])
    assert sizes(root)[1] == {"train": 30, "validation": 20, "test": 30}
    shutil.rmtree(root / "test")
    helpers.write_images(root, arrays["x_train"][:5], [0] * 5, ["unlabelled"])
    assert sizes(root)[1] == {"train": 35, "test": 20}
    assert open_dataset(DataConfig(source=root)).train.labels[-6:].tolist() == [2] + [-1] * 5


def test_train_is_a_class_among_vehicles_but_not_beside_test(arrays, tmp_path):
    helpers.write_images(tmp_path, arrays["x_train"][:20], np.arange(20) % 2, ["train", "bus"])
    assert open_dataset(DataConfig(source=tmp_path)).task.names == ("bus", "train")
    (tmp_path / "bus").rename(tmp_path / "test")
    with pytest.raises(KdjaxError, match="no images in class folders"):
        open_dataset(DataConfig(source=tmp_path))


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize("kept", [0, 90])
def test_an_unreadable_image_is_named_at_once(root, memory_gb, kept):
    file = root / "train/猫/00004.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(KdjaxError, match=r"猫/00004\.png"):
        open_dataset(DataConfig(source=root, memory_gb=memory_gb))


def test_an_edited_image_is_never_served_from_the_cache(root):
    before = open_dataset(DataConfig(source=root))
    Image.new("L", (28, 28), 7).save(root / "train/Zebra/00002.png")
    after = open_dataset(DataConfig(source=root))
    assert after.fingerprint != before.fingerprint
    assert (after.train.source.examples[0] == 7).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels(tmp_path):
    Image.new("1", (12_000, 11_000)).save(tmp_path / "vast.png")
    with pytest.raises(KdjaxError, match="limit of 120,000,000 pixels"):
        read_image(tmp_path / "vast.png", SPEC)


def sizes(source, **section):
    data = open_dataset(DataConfig(source=source, **section))
    return len(data.task.names), {name: len(split) for name, split in data.splits.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainSet", "val2017"),
    ],
)
def test_splits_under_other_names(train, test, root):
    for old, new in (("train", train), ("test", test)):
        (root / old).rename(root / "moving")
        (root / new).parent.mkdir(exist_ok=True)
        (root / "moving").rename(root / new)
    (root / "seg_pred").mkdir()
    assert sizes(root) == (3, {"train": 30, "test": 30})
    assert "seg_pred" in describe(open_dataset(DataConfig(source=root)))["not used"]


def test_a_doubtful_layout_is_named(root):
    (root / "train").rename(root / "monday")
    (root / "test").rename(root / "friday")
    with pytest.raises(KdjaxError, match="friday, monday each hold Zebra, café, 猫"):
        sizes(root)
    assert sizes(root, classes=["monday", "friday"])[0] == 2


def test_classes_whose_names_hold_a_splits_name(arrays, tmp_path):
    names = ["bullet_train", "test_tube"]
    helpers.write_images(tmp_path, arrays["x_train"][:20], np.arange(20) % 2, names)
    assert open_dataset(DataConfig(source=tmp_path)).task.names == tuple(names)


@pytest.mark.parametrize("inside", [".", "unknown"])
def test_an_unlabelled_test_folder_is_passed_over(inside, root, arrays):
    (root / "test").rename(root / "validation")
    helpers.write_images(root / "test", arrays["x_test"][:5], [0] * 5, [inside])
    assert sizes(root) == (3, {"train": 30, "test": 30})


def colour_png(values, path):
    """Pillow cannot write 16 bits in colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">2I5B", *values.shape, 16, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


DEEP = {
    "12-bit.png": lambda x, path: Image.fromarray(x.astype(np.uint16) * 16).save(path),
    "8-bit.tiff": lambda x, path: Image.fromarray(x.astype(np.int32)).save(path),
    "offset.png": lambda x, path: Image.fromarray(x.astype(np.uint16) * 16 + 2**15).save(path),
    "signed.tiff": lambda x, path: Image.fromarray(x.astype(np.int32) * 16 - 1024).save(path),
    "colour.png": lambda x, path: colour_png(x.astype(np.uint16) * 16, path),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_keep_their_contrast_in_training_and_in_use(name, arrays, tmp_path):
    digits = arrays["x_train"][:20].copy()
    digits[0] //= 8  # a dark one, which must stay dark
    for row, digit in enumerate(digits):
        (tmp_path / str(row // 10)).mkdir(exist_ok=True)
        DEEP[name](digit, tmp_path / str(row // 10) / f"{row:02}-{name}")
    data = open_dataset(DataConfig(source=tmp_path))
    np.testing.assert_array_equal(data.train.source.examples[..., 0], digits)
    stored = Pixels.model_validate_json(data.modality.model_dump_json())
    np.testing.assert_array_equal(read_image(tmp_path / f"0/00-{name}", stored)[..., 0], digits[0])


def test_a_deeper_image_than_the_model_knows_is_refused(tmp_path):
    Image.fromarray(np.full((28, 28), 40_000, np.uint16)).save(tmp_path / "x.png")
    with pytest.raises(KdjaxError, match="far outside the training data's 0 to 4095"):
        read_image(tmp_path / "x.png", SPEC.model_copy(update={"file_range": (0, 4095)}))


@pytest.mark.parametrize(
    ("entries", "turns"),
    [
        ([(0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 3, b"72\0\0")], 1),
        ([(0x0112, 2, 3, b"up\0\0")], 0),
    ],
    ids=["a resolution as text", "an orientation as text"],
)
def test_mistyped_exif_tags(entries, turns, arrays, root):
    tags = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + tags + bytes(4)
    digit = arrays["x_train"][0]
    Image.fromarray(np.rot90(digit, turns)).save(root / "train/Zebra/0.jpg", exif=exif, quality=100)
    found = open_dataset(DataConfig(source=root)).train.source.examples[0, ..., 0]
    assert np.abs(found.astype(int) - digit).mean() < 0.5


def test_all_cut_images_are_named_at_once(root):
    files = [root / "train/Zebra/a.jpg", root / "train/猫/b.jpg", root / "test/猫/c.jpg"]
    for file in files:
        Image.fromarray(helpers.images(1, (64, 64, 3))[0]).save(file)
        file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(KdjaxError, match=r"a\.jpg.*b\.jpg.*c\.jpg"):
        sizes(root)
