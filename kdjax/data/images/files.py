"""Image files as they really come, brought to one size and colour mode."""

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kdjax.data.dataset import identify
from kdjax.data.images.pixels import Pixels
from kdjax.data.modality import Modality, Range
from kdjax.errors import KdjaxError, first_line

MAX_PIXELS = 120_000_000
# Pillow knows more, but some (EPS) it reads by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic"}  # HEIC is refused by name, not passed over
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIXTEEN_BITS = (0, 65535)

File = Path | bytes


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def has_image_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def is_image(content: bytes) -> bool:
    """Whether it starts with the header of a supported format."""
    try:
        with _opened(content):
            return True
    except Unreadable:
        return False


def find_images(folder: Path) -> list[Path]:
    """The images at any depth in a folder, in order, passing over hidden and other files."""
    found = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if not is_visible(path.name):
            continue
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            found.append(path)
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):  # a link up
            found += find_images(path)
    return found


class Unreadable(KdjaxError):
    def __init__(self, file: File, cause: str) -> None:
        self.cause = cause
        self.detail = f"{file if isinstance(file, Path) else 'in a record'} ({cause})"
        super().__init__(f"cannot read the image {self.detail}; replace or remove it")


class Facts(NamedTuple):
    """Of one image, or as arrays, of many."""

    height: Any
    width: Any
    channels: Any
    checksum: Any
    identity: Any
    deep: Any
    """Whether it has more than 8 bits."""
    darkest: Any
    brightest: Any


def examine(file: File) -> Facts:
    """Decodes an image to its end, as one that is cut short has a good header."""
    with _opened(file) as image:
        content = file.read_bytes() if isinstance(file, Path) else file
        (width, height), lossy = image.size, image.format in ("JPEG", "MPO")
        image.draft(None, (1, 1))
        if (values := _deep_values(image, file)) is None:
            # As an array of the same pixels would be; JPEG decoders differ, so there by its bytes.
            identity, extremes = identify(content if lossy else image.tobytes()), (False, 0, 0)
        else:
            identity, extremes = identify(values), (True, int(values.min()), int(values.max()))
        if _orientation(image) > 4:
            width, height = height, width
        grey = Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
        if image.mode in ("P", "PA"):  # its bytes are only positions in its palette
            identity = identify(image.convert("RGBA").tobytes())
        return Facts(height, width, 1 if grey else 3, zlib.crc32(content), identity, *extremes)


def read_image(file: File, pixels: Pixels) -> np.ndarray:
    """The upright image, scaled to cover their shape and cropped to it around the centre."""
    height, width, channels = pixels.shape
    with _opened(file) as image:
        # JPEG can decode at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        values, turn = _deep_values(image, file), _TURNS.get(_orientation(image))
        if values is not None:
            alpha = image.getchannel("A") if image.mode == "RGBA" else None
            image = Image.fromarray(_eight_bits(values, pixels.file_range))
            if alpha:
                image.putalpha(alpha)
        image = image if turn is None else image.transpose(turn)
        if image.has_transparency_data:  # what lies under transparent pixels is arbitrary
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(pixels.shape)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    try:
        with Image.open(
            file if isinstance(file, Path) else io.BytesIO(file), "r", _FORMATS
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range, not integers")
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise Unreadable(file, first_line(error)) from error


def _orientation(image: Image.Image) -> int:
    """Reads that tag alone: `exif_transpose` writes all back, and fails on any that is mistyped."""
    with contextlib.suppress(TypeError, ValueError, SyntaxError, struct.error):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _deep_values(image: Any, file: File) -> np.ndarray | None:
    """Loads the image, and returns its values if they have more than 8 bits."""
    is_colour = image.mode in ("RGB", "RGBA") and re.search(r"RGB[AX]?;16", str(image.tile))
    image.load()
    if not is_colour:
        return np.asarray(image).astype(np.int64) if image.mode.startswith("I") else None
    # Pillow keeps only the high byte of a colour. Told the other byte order, it gives the low one.
    with _opened(file) as again:
        again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]  # type: ignore[attr-defined]
        return (np.asarray(image).astype(np.int64) << 8 | np.asarray(again))[..., :3]


def _swapped(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_swapped(arguments[0]), *arguments[1:])
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


def _eight_bits(values: np.ndarray, trained_on: Range | None) -> np.ndarray:
    """By the training data's range if that was deep too, and otherwise by the image's own."""
    black, white = trained_on or _range_that_holds(values.min(), values.max())
    if not 2 * black - white <= values.mean() <= 2 * white - black:
        raise ValueError(f"its values lie far outside the training data's {black:g} to {white:g}")
    return ((values - black) * 256 // (white - black + 1)).clip(0, 255).astype(np.uint8)


def _range_that_holds(darkest: int, brightest: int) -> Range:
    """As many bits as are in use, counted from 0 unless the values lie far from it."""
    black = 0 if 0 <= darkest <= brightest / 2 else int(darkest) // 256 * 256
    return black, black + 2 ** max(8, int(brightest - black).bit_length()) - 1


def common_range(survey: np.ndarray, stated: Range | None) -> Range | None:
    """The values of black and white in the deep images of a data set, given its `Facts`."""
    facts = Facts(*survey[Facts(*survey.T).deep > 0].T)
    if not len(facts.deep):
        return None
    return stated or _range_that_holds(facts.darkest.min(), facts.brightest.max())


def decoded_as(facts: Facts, pixels: Pixels) -> tuple[Any, ...]:
    """Those parts of `pixels` that change how these images are decoded."""
    by_range = facts.deep.any() and pixels.file_range != SIXTEEN_BITS
    return (pixels.shape, pixels.file_range) if by_range else (pixels.shape,)


def common_shape(
    shapes: set[tuple[int, int, int]], size: tuple[int, int] | None
) -> tuple[int, ...]:
    """The shape that a data set's images are brought to."""
    sizes = {shape[:2] for shape in shapes}
    if size is None:
        size = sizes.pop() if len(sizes) == 1 and max(min(sizes)) <= 512 else (224, 224)
    return (*size, max(shape[2] for shape in shapes))


def as_pixels(modality: Modality) -> Pixels:
    """A trained model's inputs, if image files can be read as those."""
    if not isinstance(modality, Pixels) or modality.shape[2:] not in ((1,), (3,)):
        raise KdjaxError(
            f"this model was trained on {modality.kind} of shape {modality.shape}, not on grey or "
            "RGB images; give it arrays like its training data"
        )
    return modality
