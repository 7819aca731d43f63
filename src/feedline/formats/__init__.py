"""File formats, and the decoding of a sample's fields."""

from feedline.formats.decoding import decode
from feedline.formats.inference import resolve
from feedline.formats.tar import Tar

__all__ = ["Tar", "decode", "resolve"]
