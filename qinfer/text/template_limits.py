"""Limits on a chat template's time and output. Jinja's sandbox has none, and a thread cannot be ended from outside.

Python's tracing hook runs between the lines of the compiled template, and can raise an error there.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# These count the thread's own processor time, so a busy machine does not fail a sound template.
_QUICK_S, _MOST_S, _MORE_S_PER_MESSAGE = 0.02, 2, 0.001
_MOST_CHARACTERS = 1 << 24
_EVENTS_BETWEEN_CHECKS = 32


class _Interruption(BaseException):
    """Carries an error out of the template. Jinja would catch an Exception in some places, and go on."""


class _Tracer:
    def __init__(self, most_s: float, while_slow: Callable[[], None] | None) -> None:
        self._most_s, self._while_slow = most_s, while_slow
        self._root: FrameType | None = None  # the template's main function, a generator of its output
        self._began = 0.0
        self._events = self._characters = 0

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_template = "__jinja_template__" in frame.f_globals
        if is_template and frame.f_trace not in (None, self.on_step):
            # The garbage collector is closing a loop that an earlier, failed template left. Its end is not this one's.
            frame.f_trace = None
            return None
        if self._root is None:
            if not is_template:
                return None
            self._root, self._began = frame, time.thread_time()
        # Only a namespace carries a value from one round of a loop to the next, where it could double each time.
        if frame.f_code.co_name == "__setitem__" and isinstance(
            value := frame.f_locals.get("value"), str | list | tuple
        ):
            _check_length(len(value))
        self.on_step(frame, event, argument)
        return self.on_step if is_template else None

    def on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if event == "return" and frame is self._root:
            if argument is None:
                self._root = None
                sys.settrace(None)  # the template has ended, and tokenizing is not limited
                return None
            self._characters += len(argument)
            _check_length(self._characters)
        if not self._events % _EVENTS_BETWEEN_CHECKS:
            self._check_time()
        return self.on_step

    def _check_time(self) -> None:
        spent = time.thread_time() - self._began
        if spent > self._most_s:
            raise _Interruption(TimeoutError(f"it did not end within {self._most_s:.0f} seconds"))
        if spent > _QUICK_S and self._while_slow:
            try:
                self._while_slow()
            except Exception as error:
                raise _Interruption(error) from None


def _check_length(length: int) -> None:
    if length > _MOST_CHARACTERS:
        raise _Interruption(ValueError(f"it made more than {_MOST_CHARACTERS} characters"))


@contextmanager
def limited_rendering(messages: int, while_slow: Callable[[], None] | None) -> Iterator[None]:
    """Limit the first template that this thread renders inside the block."""
    # Python 3.11 may still call a hook that has just been removed, and crashes if nothing else keeps it alive.
    previous, hook = sys.gettrace(), _Tracer(_MOST_S + messages * _MORE_S_PER_MESSAGE, while_slow).on_call
    sys.settrace(hook)
    try:
        yield
    except _Interruption as interruption:
        raise interruption.args[0] from None
    finally:
        sys.settrace(previous)
