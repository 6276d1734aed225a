"""What a debugger needs from the interpreter and the standard library lacks. All of its ctypes calls are here."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_TRACE_LINE = 2  # PyTrace_LINE
_Pointer = ctypes.c_void_p
_TraceFunction = ctypes.PYFUNCTYPE(ctypes.c_int, _Pointer, _Pointer, ctypes.c_int, _Pointer)


def _api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own: `ctypes.pythonapi.name.argtypes` is shared with every other library.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Tripwire:
    """Makes the thread that built it call `on_line(frame)` at each Python line, once any thread has armed it.

    `sys.settrace` works only from inside a thread, and leaving it on would slow every line of a run. This costs
    nothing until armed, and disarms itself when `wanted()` turns false. The owner holds `lock` to arm or disarm it,
    never arms it once the thread has ended, and keeps it for as long as the thread lives.
    """

    def __init__(self, on_line: Callable[[FrameType], None], wanted: Callable[[], bool], lock: threading.RLock) -> None:
        self._on_line, self._wanted, self._lock = on_line, wanted, lock
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._armed = False
        if sys.version_info >= (3, 12):
            self._tool = 0
        else:
            self._earlier_trace = sys.gettrace()
            self._thread_state = _api("PyThreadState_Get", _Pointer)()
            self._trace_function = _TraceFunction(self._traced)

    def _trip(self, frame: FrameType) -> None:
        if os.getpid() != self._pid:
            self.disarm()  # In a forked child, the lock may belong to a thread that was left behind.
        elif not self._wanted():
            with self._lock:
                if not self._wanted():
                    self.disarm()
        elif threading.get_ident() == self._thread:
            self._on_line(frame)

    if sys.version_info >= (3, 12):

        def arm(self) -> None:
            if self._armed:
                return
            free = [tool for tool in range(6) if sys.monitoring.get_tool(tool) is None]
            if not free:
                raise RuntimeError("other tools use all of sys.monitoring's slots")
            self._tool, events = free[0], sys.monitoring.events
            sys.monitoring.use_tool_id(self._tool, "raywatch")
            sys.monitoring.register_callback(self._tool, events.LINE, self._line)
            sys.monitoring.register_callback(self._tool, events.JUMP, self._jump)
            self._armed = True
            sys.monitoring.set_events(self._tool, events.LINE | events.JUMP)

        def disarm(self) -> None:
            if self._armed:
                self._armed = False
                sys.monitoring.set_events(self._tool, 0)
                sys.monitoring.register_callback(self._tool, sys.monitoring.events.LINE, None)
                sys.monitoring.register_callback(self._tool, sys.monitoring.events.JUMP, None)
                sys.monitoring.free_tool_id(self._tool)

        def _line(self, code: CodeType, line: int) -> None:
            self._trip(sys._getframe(1))

        def _jump(self, code: CodeType, source: int, target: int) -> None:
            if target <= source:  # A loop written on one line starts no new line.
                self._trip(sys._getframe(1))

    else:

        def arm(self) -> None:
            # Private, but the same in every 3.10 and 3.11. Only pointers are passed: no struct layout is assumed.
            set_trace = _api("_PyEval_SetTrace", ctypes.c_int, _Pointer, _TraceFunction, _Pointer)
            self._armed = True
            set_trace(self._thread_state, self._trace_function, None)

        def disarm(self) -> None:
            """Call this on the traced thread only."""
            if self._armed:
                self._armed = False
                sys.settrace(self._earlier_trace)

        def _traced(self, _object: int, _frame: int, event: int, _argument: int) -> int:
            try:
                if event == _TRACE_LINE:
                    self._trip(sys._getframe(1))
            except BaseException:
                self.disarm()  # ctypes would hand the interpreter an arbitrary result.
            return 0


def interrupt(thread: int) -> None:
    """Raises KeyboardInterrupt in a thread, as soon as it runs Python code."""
    _api("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(thread, KeyboardInterrupt)


def assign(frame: FrameType, variables: dict[str, Any]) -> None:
    """Sets variables of a live frame. Before Python 3.13, `f_locals` is only a copy of them."""
    frame.f_locals.update(variables)
    if sys.version_info < (3, 13):
        _api("PyFrame_LocalsToFast", None, ctypes.py_object, ctypes.c_int)(frame, 0)
