"""Decodes the images that requests bring. Nothing here trusts its input."""

import base64
import binascii
import io

from PIL import Image, ImageOps, UnidentifiedImageError

from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.limits import MAX_IMAGE_ASPECT, MAX_IMAGE_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS  # opening a GIF may fill a whole frame, before `decode` can see its size


def file_of(given: bytes, number: int) -> bytes:
    """The bytes of an image's file, given as such or as a data URL."""
    if given[:5].lower() != b"data:":
        return given
    header, _, body = given.partition(b",")
    try:
        if not header.lower().endswith(b";base64"):
            raise binascii.Error("it does not say base64")
        return base64.b64decode(body.translate(None, b" \r\n"), validate=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"image {number} is {quote(given[:80])}: not a valid data URL ({error})") from None


def decode(file: bytes, number: int) -> Image.Image:
    """As a viewer shows it: upright, in RGB, on white. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        _check_size(*image.size, number)
        image.getexif()
        image.info.pop("exif", None)  # or Pillow writes the tags back, which fails on any that a camera got wrong
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":
            image = image.point(lambda level: level / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"image {number} has too many pixels: the limit is {MAX_IMAGE_PIXELS}") from None
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"image {number} starts with {quote(file[:40])}: it should be a {', '.join(FORMATS)} file, as bytes or a "
            "data URL; the server fetches no URL and opens no path"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequestError(f"image {number} is corrupt: {str(error)[:200]}") from None


def _check_size(width: int, height: int, number: int) -> None:
    shown = f"image {number} is {width} by {height} pixels"
    if width * height > MAX_IMAGE_PIXELS:
        raise InvalidRequestError(f"{shown}: the limit is {MAX_IMAGE_PIXELS} in all")
    if max(width, height) > MAX_IMAGE_ASPECT * min(width, height):
        raise InvalidRequestError(f"{shown}: one side may be at most {MAX_IMAGE_ASPECT} times the other")
