"""A blocking queue through which tests wait for other threads."""

import threading

# Only a failing test waits this long, so it is sized for a JVM starting on a busy machine.
TIMEOUT_S = 30


class Inbox:
    """Items that a background thread puts in and a test takes out."""

    def __init__(self, owner):
        self._owner = owner
        self._items = []
        self._close_reason = None
        self._changed = threading.Condition()

    def put(self, item):
        with self._changed:
            self._items.append(item)
            self._changed.notify_all()

    def close(self, reason):
        """Marks the inbox closed, so that a `take` with no matching item fails immediately."""
        with self._changed:
            self._close_reason = self._close_reason or reason
            self._changed.notify_all()

    def take(self, description, predicate=lambda _: True):
        """Removes and returns the oldest matching item. `description` appears in a failure."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._close_reason or any(map(predicate, self._items)), TIMEOUT_S
            )
            for index, item in enumerate(self._items):
                if predicate(item):
                    return self._items.pop(index)
            reason = self._close_reason or f"{TIMEOUT_S} s passed"
            raise AssertionError(
                f"expected {description} from {self._owner}, but {reason}; unread: {self._items}"
            )
