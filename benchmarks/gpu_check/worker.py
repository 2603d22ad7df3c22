"""A process that computes the rows. One that crashes, hangs or spoils the card costs its row, and is replaced."""

import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

#: As torch, CUDA, and cuBLAS or cuDNN say it.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED")


class Status(StrEnum):
    DONE = "done"
    CRASHED = "CRASHED"
    NO_MEMORY = "out of memory"
    NO_TIME = "out of time"


@dataclass
class Outcome:
    status: Status
    #: What the function returned, in plain Python types.
    value: Any = None
    error: str = ""
    #: What hf_packing has warned of or logged.
    warnings: list[str] = field(default_factory=list)


class Worker:
    """Calls functions of this package, each given as "module.function"."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def run(self, function: str, *arguments: Any, seconds: float, deadline: float) -> Outcome:
        """Returns within `seconds`, not counting the process's start, and by `deadline` on `time.monotonic`."""
        if time.monotonic() >= deadline:
            return Outcome(Status.NO_TIME)
        if self._process is None:
            started = self._start(deadline)
            if started.status != Status.DONE:
                self.close()
                return started
        return self._ask((function, arguments), min(deadline, time.monotonic() + seconds))

    def close(self, patience: float = 5.0) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(patience)
            self._process.kill()
            self._process.join(5)
            self._process = None

    def _start(self, deadline: float) -> Outcome:
        context = get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        return self._ask(("machine.start", ()), deadline)

    def _ask(self, call: tuple[str, tuple[Any, ...]], deadline: float) -> Outcome:
        try:
            self._pipe.send(call)
            has_answered = self._pipe.poll(max(deadline - time.monotonic(), 0))
            outcome, is_sound = self._pipe.recv() if has_answered else (Outcome(Status.NO_TIME), False)
        except (EOFError, OSError):
            self._process.join(5)
            outcome = Outcome(Status.CRASHED, error=f"the process ended with exit code {self._process.exitcode}")
            is_sound = False
        if not is_sound:
            self.close(patience=0)
        return outcome


def _serve(pipe: Connection) -> None:
    os.dup2(2, 1)  # only the report goes to standard output
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        with _our_warnings() as heard:
            outcome = _call(function, arguments)
        outcome.warnings = list(dict.fromkeys(heard))
        pipe.send((outcome, _call("machine.clean_up", ()).status == Status.DONE))


def _call(name: str, arguments: tuple[Any, ...]) -> Outcome:
    module, function = name.split(".")
    try:
        return Outcome(Status.DONE, getattr(import_module(f"{__package__}.{module}"), function)(*arguments))
    except Exception as error:
        if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
            return Outcome(Status.NO_MEMORY)
        traceback.print_exc()
        return Outcome(Status.CRASHED, error=f"{type(error).__name__}: {error}")


@contextmanager
def _our_warnings() -> Iterator[list[str]]:
    heard: list[str] = []

    def hear(message: Warning, *details: Any) -> None:
        # The file that a warning names depends on its `stacklevel`, so this looks at who has called `warn`.
        caller = sys._getframe(1)
        while caller.f_back and Path(caller.f_code.co_filename).stem.endswith("warnings"):
            caller = caller.f_back
        if caller.f_globals.get("__name__", "").startswith("hf_packing."):
            heard.append(str(message))

    logger, handler = logging.getLogger("hf_packing"), logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    logger.addHandler(handler)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = hear
        yield heard
    logger.removeHandler(handler)
