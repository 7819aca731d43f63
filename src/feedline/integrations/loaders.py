"""What a framework's glue asks of either loader."""

from typing import Any

from feedline.loader import Loader


def is_loader(thing: Any) -> bool:
    # The drop-in is known by a method, so that one in a framework's wrapper counts too.
    return isinstance(thing, Loader) or hasattr(thing, "abandon_epoch")


def is_endless(loader: Any) -> bool:
    return isinstance(loader, Loader) and loader.dataset.stage.endless


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError, NotImplementedError:
        return None
