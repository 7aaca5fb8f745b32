"""A `Task` for scheduler tests that does not import torch. Workers import it by name.

An item's id is `BEHAVIOR/NAME`, where BEHAVIOR is one of the cases of `ScriptedTask._run_item`.
"""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from opparity.compare.status import Stage, Status, Verdict

OVERLAP_SECONDS = 0.2
"""How long an item keeps running so that a wrongly scheduled item can overlap with it."""


@dataclass(frozen=True)
class ScriptedTask:
    log_path: Path
    """Receives the lines `start ID` and `end ID` from all workers, in order."""
    startup_crash_count: int = 0
    """How many workers exit in `prepare` before one succeeds."""

    def preload(self, targets):
        pass

    def prepare(self, targets):
        if self.count_attempts("prepare") < self.startup_crash_count:
            self._log("start prepare")
            os._exit(3)

    def estimate_seconds(self, target):
        return 0.0

    def run(self, items, targets, reporter):
        reporter.start_stage(None, targets, Stage.EXPORT)
        if any(item.id.startswith("abort-shared-stage/") for item in items):
            os.abort()
        for index, item in enumerate(items):
            reporter.start_stage(index, targets, Stage.RUNTIME)
            self._log(f"start {item.id}")
            self._run_item(item.id)
            self._log(f"end {item.id}")
            verdict = Verdict(status=Status.PASS, detail=str(os.getpid()))
            reporter.report_verdict(index, item, targets, verdict)

    def read_log(self):
        return self.log_path.read_text().splitlines() if self.log_path.exists() else []

    def count_attempts(self, item_id):
        return self.read_log().count(f"start {item_id}")

    def _log(self, line):
        with self.log_path.open("a") as file:
            file.write(f"{line}\n")

    def _run_item(self, item_id):
        is_first_attempt = self.count_attempts(item_id) == 1
        match item_id.partition("/")[0]:
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "segfault-once" if is_first_attempt:
                os.kill(os.getpid(), signal.SIGSEGV)
            case "exit":
                os._exit(0)
            case "hang":
                time.sleep(600)
            case "raise":
                raise KeyError(item_id)
            case "oom":
                raise MemoryError
            case "oom-once" if is_first_attempt:
                while not any(line.startswith("start slow/") for line in self.read_log()):
                    time.sleep(0.01)
                raise MemoryError
            case "oom-once" | "slow":
                time.sleep(OVERLAP_SECONDS)
