"""The pool of processes. Each is a fresh interpreter, minded by a thread that replaces it if it dies."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.runtime import host
from feedline.runtime.channel import HELLO, Channel
from feedline.runtime.lending import Borrower
from feedline.runtime.minding import Definition, MindedPool, Minder
from feedline.runtime.pickling import dump_definition, set_aside
from feedline.runtime.shared import new_memory
from feedline.stages.chunks import Op

# The pipes are moved off descriptors 0 and 1 before anything can read or print.
_BOOTSTRAP = """
import json, os, sys
sys.path[:], sys.argv[:], stdout, *arguments = json.loads(os.environ.pop("FEEDLINE_WORKER"))
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(stdout, 1)
from feedline.runtime.worker import main
main(*pipes, *arguments)
"""
_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_PIPE_BYTES = 1 << 20
_WORTH_SHARING = 1 << 20


@dataclass(frozen=True)
class _Definition(Definition):
    """Its large arrays lie in memory that each worker maps."""

    data: bytes
    spans: list[slice]
    descriptor: int | None


class ProcessPool(MindedPool):
    def __init__(self, size: int, worker_init: Op | None, heartbeat: float | None, spare_bytes: int) -> None:
        super().__init__(size, worker_init, _define, partial(_Minder, [size, heartbeat, spare_bytes // size]))


def _define(thing: Any) -> _Definition:
    large: list[NDArray[np.uint8]] = []
    data, things = dump_definition(thing, set_aside(large, _WORTH_SHARING) if host.is_tuned() else None)
    if not large:
        return _Definition(things, data, [], None)
    descriptor = new_memory(0)
    definition = _Definition(things, data, [], descriptor)
    weakref.finalize(definition, os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as memory:
        for array in large:
            start = memory.seek(-memory.tell() % 64, os.SEEK_CUR)
            definition.spans.append(slice(start, start + memory.write(array.data)))
    return definition


class _Link(Borrower):
    def send(self, *header: Any, body: bytes = b"", descriptor: int | None = None) -> None:
        self.channel.send(self.released(), *header, body=body, descriptor=descriptor)

    def define(self, numbers: list[int], definition: _Definition) -> None:
        self.send("define", numbers, definition.spans, body=definition.data, descriptor=definition.descriptor)


class _Minder(Minder):
    def __init__(self, settings: list[Any], index: int, init: dict[int, Definition]) -> None:
        self._arguments = [index, *settings]
        self._process: subprocess.Popen[bytes] | None = None
        super().__init__(index, init)

    def _one_life(self) -> str:
        process, channel = _spawn(self._arguments)
        self._process = process
        try:
            if not self._stopped and HELLO in iter(process.stdout.readline, b""):  # type: ignore[union-attr]
                self._serve(_Link(channel))
        except EOFError, BrokenPipeError:
            pass
        finally:
            _kill(process)
            with self._changed:
                self._link = None
                channel.close()
            process.wait()
        return cause_of_death(process.returncode)

    def _kill(self) -> None:
        if process := self._process:
            _kill(process)


def cause_of_death(status: int) -> str:
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return f"({how}). " + ("The system may be out of memory." if status == -9 else "To see why, run with no workers.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With the programs that it has started, such as ffmpeg."""
    if host.is_tuned() and process.returncode is None:  # not yet reaped, so the number is still its own
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _spawn(arguments: list[Any]) -> tuple[subprocess.Popen[bytes], Channel]:
    with ExitStack() as childs_ends:
        options: dict[str, Any] = {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
        courier, stdout, far_courier = None, 2, None
        if host.is_tuned():
            courier, far = socket.socketpair()
            far_courier, stdout = childs_ends.enter_context(far).fileno(), os.dup(1)
            childs_ends.callback(os.close, stdout)
            options = {"pass_fds": (far_courier, stdout)}
        setup = json.dumps([list(map(str, sys.path)), sys.argv, stdout, far_courier, *arguments])
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_ENVIRONMENT, **os.environ, "FEEDLINE_WORKER": setup},
            start_new_session=True,  # Ctrl-C is for the training loop, which then closes the loader
            **options,
        )
    assert process.stdout and process.stdin
    if courier:
        for pipe in (process.stdin, process.stdout):
            with suppress(PermissionError):  # many ranks can use up a user's quota; small pipes work too
                fcntl = importlib.import_module("fcntl")  # Windows has none
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process, Channel(process.stdout, process.stdin, courier)
