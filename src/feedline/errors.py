"""feedline's own exceptions, and tracebacks that show the user's code rather than ours."""

import os
from types import TracebackType

_PACKAGE = os.path.dirname(__file__) + os.sep


class StorageError(OSError):
    """A file is damaged, or changed while it was being read. Never skipped as a bad sample."""


class StateError(ValueError):
    """A saved state does not belong to this pipeline."""


class WorkerError(RuntimeError):
    """A worker process could not start, or died twice on the same element."""


class CannotTravel(TypeError):
    """A function, its input or its result cannot pass between processes."""


def without_our_frames(error: BaseException) -> BaseException:
    """Drops feedline's frames from the traceback, unless FEEDLINE_TRACEBACK=full."""
    if os.environ.get("FEEDLINE_TRACEBACK") == "full":
        return error
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno or 0)
    return error.with_traceback(trimmed)
