"""A program's ONNX Runtime sessions, each opened when it is first needed."""

import threading
from typing import Any

from lcsdk.adapters import onnx_runtime
from lcsdk.backends.cpu.program import Program
from lcsdk.concurrency.fork_handlers import leak_reference, register_fork_handler

HEAD, BATCHED_STACK = -2, -1


class SessionPool:
    """Several engines may run one session at once, and so share its weights."""

    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()
        register_fork_handler(self, SessionPool._reset_after_fork)

    def __getitem__(self, index: int) -> Any:
        """Return the session of segment `index`, or of `HEAD` or `BATCHED_STACK`."""
        with self._lock:
            if index not in self._sessions:
                program = self.program
                graph = (*program.segments, program.head, program.batched_stack)[index]
                self._sessions[index] = onnx_runtime.open_session(
                    graph, self.threads, optimize=False
                )
            return self._sessions[index]

    def _reset_after_fork(self) -> None:
        """Leak the sessions: after a fork their threads do not exist, so destructors would hang."""
        for session in self._sessions.values():
            leak_reference(session)
        self._sessions, self._lock = {}, threading.Lock()
