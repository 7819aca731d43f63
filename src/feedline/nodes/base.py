"""A node is an iterator that can be reset, to its start or to a state. A loader makes epochs of one."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from feedline.errors import StateError

T = TypeVar("T", covariant=True)  # torchdata.nodes exports one, for nodes of your own
type State = dict[str, Any]

VERSION = 1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state_dict: State) -> None: ...


class BaseNode[T](Iterator[T]):
    """Subclasses define `reset`, which calls this one, `next` and `get_state`."""

    __has_been_reset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, initial_state: State | None = None) -> None:
        """Starts the next epoch, or goes on from what `get_state` returned."""
        self.__has_been_reset = True

    def next(self) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define next().")

    def get_state(self) -> State:
        raise NotImplementedError(f"{type(self).__name__} must define get_state().")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self.__has_been_reset:
            self.__first_reset()
        return self.next()

    def state_dict(self) -> State:
        if not self.__has_been_reset:
            self.__first_reset()
        return self.get_state()

    def __first_reset(self) -> None:
        self.reset(None)
        if not self.__has_been_reset:
            raise NotImplementedError(f"{type(self).__name__}.reset must call super().reset(initial_state).")


def is_unordered(node: Any) -> bool:
    """Whether a node with `in_order=False` feeds this one. Reading it again from a state then gives another order."""
    todo, seen = [node], {id(node)}
    while todo:
        members = getattr(todo.pop(), "__dict__", {})
        if members.get("num_workers") and not members.get("in_order", True):
            return True
        for member in list(members.values()):
            group = (
                member.values() if isinstance(member, dict) else member if type(member) in (list, tuple) else [member]
            )
            for source in takewhile(lambda thing: isinstance(thing, Iterator) and hasattr(thing, "get_state"), group):
                if id(source) not in seen:
                    seen.add(id(source))
                    todo.append(source)
    return False


class Loader[T]:
    """Each pass resets `root`. After `load_state_dict` the next pass goes on from the state instead.

    If nothing is left there, that pass is the whole next epoch, unless `restart_on_stop_iteration` is false.
    """

    def __init__(self, root: BaseNode[T], restart_on_stop_iteration: bool = True) -> None:
        self.root, self.restart_on_stop_iteration = root, restart_on_stop_iteration
        self._pass = _Pass(root)
        self._loaded: State | None = None
        self._is_fresh = self._was_reset = False

    def __iter__(self) -> _Pass[T]:
        if self._loaded:
            self._pass.reset(self._loaded)
            if self.restart_on_stop_iteration and not self._pass.has_next():
                self._pass.reset(None)
        elif not self._is_fresh:
            self._pass.reset(None)
        self._loaded, self._is_fresh, self._was_reset = None, False, True
        return self._pass

    def state_dict(self) -> State:
        if self._loaded:
            return dict(self._loaded)
        if not self._was_reset:  # and the first pass must not count as a second
            self._pass.reset(None)
            self._is_fresh = self._was_reset = True
        return self._pass.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        _check(state_dict)
        self._loaded = dict(state_dict)


def _check(state: State) -> None:
    if "root" in state and "num_yielded" in state:
        raise StateError("This state was saved by torchdata, whose format feedline cannot read. Start without it.")
    if state.get("feedline.nodes") != VERSION:
        raise StateError(f"This is not a state of format {VERSION} from feedline.nodes.Loader.state_dict().")


class _Pass[T](BaseNode[T]):
    """What `iter(loader)` gives: a node with the loader's state, which can look one element ahead."""

    def __init__(self, root: BaseNode[T]) -> None:
        self.root = root
        self._peeked: list[tuple[State, T]] = []  # with the state before it

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            _check(initial_state)
        self._peeked = []
        self.root.reset(initial_state and initial_state["root"])

    def has_next(self) -> bool:
        if not self._peeked:
            with suppress(StopIteration):
                self._peeked.append((self.get_state(), next(self.root)))
        return bool(self._peeked)

    def next(self) -> T:
        return self._peeked.pop()[1] if self._peeked else next(self.root)

    __next__ = next  # a loader resets it before anyone sees it

    def get_state(self) -> State:
        return dict(self._peeked[0][0]) if self._peeked else {"feedline.nodes": VERSION, "root": self.root.state_dict()}
