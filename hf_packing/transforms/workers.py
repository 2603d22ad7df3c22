"""Worker processes that keep order, hold one chunk each, and never outlive or hang their caller.

``multiprocess.Pool`` reads its input without bound, and waits for ever on a killed worker.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

import dill
import multiprocess
import pyarrow as pa
from multiprocess.connection import wait

from hf_packing.errors import PackingError
from hf_packing.tables.lists import from_bytes, to_bytes

Convert = Callable[[Any, int], pa.Table]


class WorkerError(PackingError, RuntimeError):
    """A worker process died, or holds the traceback of an exception raised in one."""


def ordered_map(
    convert: Convert, tasks: Iterable[tuple[Any, int]], num_proc: int | None
) -> Generator[pa.Table, None, None]:
    # A DataLoader's workers are daemons, which may have no children.
    is_daemon = multiprocessing.current_process().daemon or multiprocess.current_process().daemon
    if not num_proc or num_proc == 1 or is_daemon:
        yield from (convert(*task) for task in tasks)
        return
    workers: list[_Worker] = []
    busy: deque[_Worker] = deque()
    try:
        for task in tasks:
            if len(workers) < num_proc:
                workers.append(worker := _Worker(convert, workers))
                result = None
            else:
                worker = busy.popleft()
                result = worker.receive(workers)
            worker.send(*task)
            busy.append(worker)
            if result is not None:
                yield result
        while busy:
            yield busy.popleft().receive(workers)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, convert: Convert, siblings: list["_Worker"]) -> None:
        self.pipe, theirs = multiprocess.Pipe()
        # A forked child inherits the parent's ends, and would then never see the parent die.
        inherited = [worker.pipe for worker in (*siblings, self)] if multiprocess.get_start_method() == "fork" else []
        self.process = multiprocess.Process(target=_serve, args=(convert, theirs, inherited), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, chunk: Any, first_row: int) -> None:
        try:
            self.pipe.send((to_bytes(chunk) if isinstance(chunk, pa.Table) else chunk, first_row))
        except OSError as error:
            raise self._died() from error

    def receive(self, workers: list["_Worker"]) -> pa.Table:
        ready = wait([self.pipe, *(worker.process.sentinel for worker in workers)])
        if self.pipe not in ready:
            raise next(worker for worker in workers if worker.process.sentinel in ready)._died()
        try:
            failure = self.pipe.recv()
            if failure is None:
                return from_bytes(self.pipe.recv_bytes())
        except (EOFError, OSError) as error:
            raise self._died() from error
        pickled, trace = failure
        remote = WorkerError(f"in a worker process:\n{trace}")
        try:
            original = dill.loads(pickled)
        except Exception:
            raise remote from None
        raise original from remote

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _died(self) -> WorkerError:
        self.process.join(5)
        return WorkerError(
            f"a worker process died with exit code {self.process.exitcode}; -9 often means out of memory"
        )


def _serve(convert: Convert, pipe: Any, inherited: list[Any]) -> None:
    for end in inherited:
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, ConnectionError):
        while True:
            chunk, first_row = pipe.recv()
            try:
                result = to_bytes(convert(from_bytes(chunk) if isinstance(chunk, bytes) else chunk, first_row))
            except Exception as error:
                pickled = b""
                with suppress(Exception):
                    pickled = dill.dumps(error)
                pipe.send((pickled, traceback.format_exc()))
            else:
                pipe.send(None)
                pipe.send_bytes(result)
