"""Calls a function in a fresh interpreter, so that no run inherits another's threads, heap or imports."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 600


class RunFailed(Exception):
    """The message is the reason in one line; `output` is all that the process printed."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason)
        self.output = output


def isolated[T](function: Callable[..., T], *args: Any, within: Sequence[str] = ()) -> T:
    """`within` is a command that runs the interpreter, such as `unshare`."""
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        ending = run_child(folder, within)
        output = (folder / "output").read_text(errors="replace")
        if not (folder / "reply").exists():
            raise RunFailed(ending, output)
        result, error = pickle.loads((folder / "reply").read_bytes())
    if error:
        raise RunFailed(error, output)
    return result


def run_child(folder: Path, within: Sequence[str]) -> str:
    """Runs the call in `folder`, and says how the process ended."""
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    with (folder / "output").open("wb") as output:
        child = subprocess.Popen(
            [*within, sys.executable, "-m", __name__, folder],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONPATH": search_path},
            start_new_session=True,
        )
    try:
        return f"exit status {child.wait(TIMEOUT_SECONDS)}"
    except subprocess.TimeoutExpired:
        return f"no result after {TIMEOUT_SECONDS} s"
    finally:
        # Workers left behind would take cores from the next run.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def answer(folder: Path) -> None:
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork")  # the fastest for torch and torchdata
    try:
        function, args = pickle.loads((folder / "call").read_bytes())
        reply = function(*args), None
    except Exception as error:
        traceback.print_exc()
        reply = None, f"{type(error).__name__}: {error}".splitlines()[0]
    (folder / "reply").write_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    answer(Path(sys.argv[1]))
