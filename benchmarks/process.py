"""A handle on a worker process, which turns a crash or a time-out into an error reply."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_ENVIRONMENT = {
    # Several processes compile at once, and each would otherwise start a helper per core.
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
    # Restarting the profiler's back end is slow, and unsafe beside CUDA graphs.
    "TEARDOWN_CUPTI": "0",
}


class Process:
    """Starts on the first request, and again on the first after it was lost."""

    def __init__(self, command: Sequence[str], environment: dict[str, str] | None = None) -> None:
        self._command, self._environment = command, os.environ | (environment or {})
        self._child: subprocess.Popen[bytes] | None = None

    @classmethod
    def worker(cls, **settings: Any) -> "Process":
        interpret = {"TRITON_INTERPRET": "1"} if settings["device"] == "cpu" else {}
        return cls([sys.executable, "-m", "benchmarks.worker", json.dumps(settings)], _ENVIRONMENT | interpret)

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        # In a session of its own, so that `stop` also ends the compilers that it starts.
        self._child = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=Path(__file__).parents[1],
            env=self._environment,
            start_new_session=True,
        )
        return self._child

    def ask(self, action: str, key: str | None, seconds: float) -> dict[str, Any]:
        if seconds <= 0:
            return {"error": "not reached within the time limit"}
        child = self._child or self._start()
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(child.stdin.fileno(), json.dumps([action, key]).encode() + b"\n")
        if not select.select([child.stdout], [], [], seconds)[0]:
            return self._lost(f"no answer within {seconds:.0f} s")
        line = child.stdout.readline()
        if not line.endswith(b"\n"):
            return self._lost("the process crashed")
        reply = json.loads(line)
        if not reply.pop("usable"):
            self.stop()
        return reply

    def _lost(self, reason: str) -> dict[str, Any]:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        self.stop()
        return {"error": reason, "traceback": log}

    def kill(self) -> None:
        """Does not wait. Another thread may be in `ask`, which then returns an error."""
        if child := self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        child, self._child = self._child, None
        if child:
            # Leaving these closes the pipes and the log, and waits until the device's memory is free.
            with child, self._log:
                pass
