"""Image files, and the messages that carry them."""

import base64
import io
import struct
import zlib

from PIL import ExifTags, Image


def png(colour, width=64, height=64, rows=None):
    """Of one colour, with or without alpha. With `rows`, it has only that many of those that its header claims."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2 if len(colour) == 3 else 6, 0, 0, 0)
    pixels = zlib.compress((b"\0" + bytes(colour) * width) * (rows or height), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned():
    """What a camera notes when its picture is to be turned clockwise."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def showing(*files, text="What colour is this image?"):
    urls = [file if isinstance(file, str) else data_url(file) for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
