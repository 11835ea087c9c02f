"""Lets one thread at a time work on an engine."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator


class Turns:
    """A lock on which a thread may also wait for a result. Brief work comes before the next step.

    The turn names its thread. So if an interrupt keeps a thread from giving it up, its next call still can.
    """

    def __init__(self, tidy: Callable[[], None]) -> None:
        """`tidy` is a method that runs at the end of every turn. Its object is held weakly."""
        self._tidy = weakref.WeakMethod(tidy)
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._brief: set[int] = set()

    @contextlib.contextmanager
    def taken(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Gives whether it has the turn. Without `unless`, the work counts as brief, and it always has."""
        me = threading.get_ident()
        try:
            with self._changed:
                if unless is None:
                    self._brief.add(me)
                    self._changed.wait_for(lambda: self._owner in (None, me))
                else:
                    self._changed.wait_for(
                        lambda: unless() or (self._owner in (None, me) and self._brief <= {me})
                    )
                self._brief.discard(me)
                if unless is None or not unless():
                    self._owner = me
            yield self._owner == me
        finally:
            self._end(me)

    def tidy_if_free(self) -> None:
        """It never waits, since the collector may call it in the middle of a turn."""
        with self._changed:
            if self._owner is None:
                self._owner = threading.get_ident()
                self._end(self._owner)

    def _end(self, me: int) -> None:
        with self._changed:
            try:
                if self._owner == me and (tidy := self._tidy()) is not None:
                    tidy()
            finally:
                self._brief.discard(me)
                self._owner = None if self._owner == me else self._owner
                self._changed.notify_all()
