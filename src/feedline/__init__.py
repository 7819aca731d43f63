"""Feeds training loops: the same samples in the same order whatever the workers, and an exact resume."""

import lazy_loader

# Each name is imported when it is first used, so that a worker process loads only what its pipeline needs.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("nodes", "ptar", "torch")]  # other libraries' interfaces


def __dir__() -> list[str]:
    return __all__
