"""The libraries of the `vision` extra, imported once."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from feedline.extras import require


@dataclass(frozen=True)
class Libraries:
    simplejpeg: Any
    pillow: Any
    pillow_files: Any
    simd_resize: Any  # None on platforms that it has no wheel for


@cache
def libraries() -> Libraries:
    return Libraries(
        simplejpeg=require("simplejpeg", "vision"),
        pillow=require("PIL.Image", "vision"),
        pillow_files=require("PIL.ImageFile", "vision"),
        simd_resize=require("cykooz_resizer", "vision") if find_spec("cykooz_resizer") else None,
    )
