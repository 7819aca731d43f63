"""Sizes a stage's tasks from what the last ones cost, and tells whether they are worth sending away."""

from dataclasses import dataclass

from feedline.runtime.handover import Handover
from feedline.stages.values import new_bytes

_MEMORY = 0.7  # the share of past measurements that each new one leaves
_TASK_OVERHEAD = 40e-6
_SECONDS_HERE = 0.004
SECONDS_AWAY = 0.008
_SECONDS_BEFORE_SENDING = 0.01
# What the loader's own process pays to have work done elsewhere.
_PER_RESULT = 8e-6
_PER_INPUT = 0.2e-6
_PER_BYTE = 0.05e-9
# Our own ops hold the GIL for a few microseconds an element, so threads gain only on much longer ones.
_PER_INPUT_ON_THREADS = 20e-6


@dataclass
class Pace:
    seconds_away: float = SECONDS_AWAY  # how long a task in a pool should take
    count: int = 1  # elements in the next task
    must_stay: bool = False  # its functions or its data cannot pass between processes
    draws_globally: bool | None = None  # from the training loop's generators, if it ran in this process
    handover: Handover | None = None
    handed_over: bool = False
    worth_threads: bool = False
    worth_processes: bool = False
    bytes_each: float = 0.0
    seconds_each: float = 0.0
    spent: float = 0.0
    _seconds: float = 0.0
    _results: float = 0.0
    _inputs: float = 0.0

    def record(self, results: int, inputs: int, seconds: float, size: int, most_bytes: int, away: bool) -> None:
        self.spent += seconds
        self._seconds = self._seconds * _MEMORY + max(seconds - _TASK_OVERHEAD, seconds / 10, 1e-9)
        self._results = self._results * _MEMORY + results
        self._inputs = self._inputs * _MEMORY + inputs
        self.seconds_each = self._seconds / self._results
        self.bytes_each = max(size / results, self.bytes_each * _MEMORY, 1)
        if self.spent > _SECONDS_BEFORE_SENDING:
            trip = self._results * (_PER_RESULT + self.bytes_each * _PER_BYTE) + self._inputs * _PER_INPUT
            margin = 0.6 if away else 1.0  # so that work near the line does not move to and fro
            self.worth_processes = self._seconds > 2 * margin * trip
            self.worth_threads = self._seconds > margin * self._inputs * _PER_INPUT_ON_THREADS
        cost = self.bytes_each if away or self.worth_processes else new_bytes(self.bytes_each, self.seconds_each)
        ideal = min((self.seconds_away if away else _SECONDS_HERE) / self.seconds_each, most_bytes / cost)
        # Powers of two, so that tasks ask for the same few sizes of memory.
        self.count = 1 << (int(max(1, min(ideal, 4 * self.count))).bit_length() - 1)
