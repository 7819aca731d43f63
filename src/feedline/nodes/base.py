"""A node is an iterator that can be reset, to its start or to a state. A loader makes epochs of one."""

from collections.abc import Iterator
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

from feedline.errors import StateError

T = TypeVar("T", covariant=True)
State: TypeAlias = dict[str, Any]

VERSION = 1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state_dict: State) -> None: ...


class BaseNode(Iterator[T]):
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


class Loader(Generic[T]):
    """Each pass resets `root`. After `load_state_dict` the next pass goes on from the state instead.

    If nothing is left there, that pass is the whole next epoch, unless `restart_on_stop_iteration` is false.
    """

    def __init__(self, root: BaseNode[T], restart_on_stop_iteration: bool = True) -> None:
        self.root, self.restart_on_stop_iteration = root, restart_on_stop_iteration
        self._loaded: State | None = None  # until an element that follows it is handed out
        self._resumes = self._is_fresh = self._was_reset = False

    def __iter__(self) -> Iterator[T]:
        first: list[T] = []
        if self._resumes and self._loaded:
            self.root.reset(self._loaded["root"])
            if self.restart_on_stop_iteration:
                try:
                    first.append(next(self.root))
                except StopIteration:
                    self.root.reset(None)
        elif not self._is_fresh:
            self._loaded = None
            self.root.reset(None)
        self._resumes, self._is_fresh, self._was_reset = False, False, True
        return _Pass(self, first)

    def state_dict(self) -> State:
        if self._loaded:
            return dict(self._loaded)
        if not self._was_reset:  # and the first pass must not count as a second
            self.root.reset(None)
            self._is_fresh = self._was_reset = True
        return {"feedline.nodes": VERSION, "root": self.root.state_dict()}

    def load_state_dict(self, state_dict: State) -> None:
        if "root" in state_dict and "num_yielded" in state_dict:
            raise StateError("This state was saved by torchdata, whose format feedline cannot read. Start without it.")
        if state_dict.get("feedline.nodes") != VERSION:
            raise StateError(f"This is not a state of format {VERSION} from feedline.nodes.Loader.state_dict().")
        self._loaded, self._resumes, self._is_fresh = dict(state_dict), True, False


class _Pass(Iterator[T]):
    def __init__(self, loader: Loader[T], first: list[T]) -> None:
        self._loader, self._root, self._first = loader, loader.root, first
        self._begun = False

    def __next__(self) -> T:
        if self._begun:
            return next(self._root)
        self._begun = True
        if not self._loader._resumes:
            self._loader._loaded = None
        return self._first.pop() if self._first else next(self._root)
