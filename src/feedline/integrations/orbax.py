"""Saves and restores a loader with version 1 of Orbax's interface."""

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import dataclass
from itertools import count
from typing import Any

from feedline.errors import StateError
from feedline.extras import require
from feedline.runtime.merging import merge_states

_saves = count()  # All processes save in the same order, so this gives each barrier a name that they share.


@dataclass(frozen=True)
class Checkpointable:
    """A loader as one of the items of `save_checkpointables` and `load_checkpointables`.

    Each process writes its own state. Loading joins them, so the number of processes may change wherever the
    pipeline allows it, and starts prefetching.
    """

    loader: Any

    def __post_init__(self) -> None:
        require("orbax.checkpoint", "jax")

    async def save(self, directory: Any) -> Awaitable[None]:
        multihost, number = require("orbax.checkpoint.experimental.v1", "jax").multihost, next(_saves)
        # Taken now, because training goes on while the file is written.
        text = json.dumps({"processes": multihost.process_count(), "state": self.loader.state_dict()})
        name = _file_name(multihost.process_index())

        async def write() -> None:
            await asyncio.to_thread((await directory.await_creation() / name).write_text, text)
            # Orbax's first process renames the folder as soon as its own writes end.
            await multihost.sync_global_processes("feedline:written", operation_id=str(number))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        first = await _read(directory, 0)
        others = await asyncio.gather(*(_read(directory, process) for process in range(1, first["processes"])))
        self.loader.load_state_dict(merge_states(saved["state"] for saved in (first, *others)))
        if start := getattr(self.loader, "start_prefetch", None):
            start()
        return asyncio.sleep(0)  # nothing is left for the background


def _file_name(process: int) -> str:
    return f"process-{process}.json"


async def _read(directory: Any, process: int) -> Any:
    path = directory / _file_name(process)
    try:
        return json.loads(await asyncio.to_thread(path.read_text))
    except (FileNotFoundError, ValueError) as error:
        raise StateError(
            f"The loader's state {path} is missing or damaged. Every process must save its loader, to storage that "
            "all of them can read. Load an earlier checkpoint."
        ) from error
