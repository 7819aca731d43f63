"""One module for each family of workloads. Any module here that has `ROWS` is found.

A row needs a workload (usually `Throughput`, with a `Truth` to check against), feedline's dataset, and
the peers with the settings to try; `operators.py` is the shortest example. Import libraries inside the
functions that use them, so that a run loads only its own contender.
"""

import importlib
import pkgutil

from benchmarks.contest import Row


def all_rows() -> list[Row]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    rows = (row for module in modules for row in getattr(module, "ROWS", ()))
    return sorted(rows, key=lambda row: (isinstance(row.number, str), row.number))
