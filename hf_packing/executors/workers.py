"""Worker processes that keep order, hold one chunk each, and never outlive or hang their caller.

``multiprocess.Pool`` reads its input without bound, and waits for ever on a killed worker.
"""

import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress

import dill
import multiprocess
import pyarrow as pa
from multiprocess.connection import Connection, wait

from hf_packing.core.errors import PackingError
from hf_packing.executors.cores import usable_cores
from hf_packing.executors.stream.convert import Chunk
from hf_packing.tables.lists import from_bytes, to_bytes

_MOST_WORKERS = 16
_SECONDS_WORTH_WORKERS = 1.0
Convert = Callable[[Chunk, int], pa.Table]


class WorkerError(PackingError, RuntimeError):
    """A worker process died, or holds the traceback of an exception raised in one."""


class Workers:
    """Up to ``num_proc`` processes, which start when they are needed and stay until ``close``."""

    def __init__(self, convert: Convert, num_proc: int | None) -> None:
        self._convert = convert
        # A DataLoader's workers are daemons, which may have no children.
        is_daemon = multiprocessing.current_process().daemon or multiprocess.current_process().daemon
        self.count = 1 if is_daemon else num_proc or 1
        self._workers: list[_Worker] = []

    def map(self, tasks: Iterable[tuple[Chunk, int]]) -> Iterator[pa.Table]:
        if self.count == 1:
            yield from (self._convert(*task) for task in tasks)
            return
        finished: dict[int, pa.Table | Exception] = {}
        workers, numbered, sent, turn = self._workers, enumerate(tasks), 0, 0
        while True:
            # A quick worker may run ahead of a slow one, but only so far.
            while sent - turn < 2 * self.count and sum(worker.number is not None for worker in workers) < self.count:
                task = next(numbered, None)
                if task is None:
                    break
                if all(worker.number is not None for worker in workers):
                    workers.append(_Worker(self._convert, workers))
                next(worker for worker in workers if worker.number is None).send(task[0], *task[1])
                sent += 1
            if turn == sent:
                return
            if turn not in finished:
                finished.update(_collect(workers))
                continue
            result = finished.pop(turn)
            if isinstance(result, Exception):
                raise result
            turn += 1
            yield result

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()


def ordered_map(
    convert: Convert, tasks: Iterable[tuple[Chunk, int]], num_proc: int | None
) -> Generator[pa.Table, None, None]:
    with closing(Workers(convert, num_proc)) as workers:
        yield from workers.map(tasks)


def on_idle_cores(convert: Convert, tasks: Iterable[tuple[Chunk, int]], count: int) -> Generator[pa.Table, None, None]:
    """``ordered_map`` of ``count`` tasks, with workers only once a task shows that the rest are worth starting them."""
    tasks = iter(tasks)
    # Other ways to start a process import everything again, and need a guard in the user's script.
    cores = min(usable_cores(), _MOST_WORKERS) if sys.platform == "linux" else 1
    may_fork = cores > 1 and multiprocess.get_start_method(allow_none=True) in (None, "fork")
    for done, task in enumerate(tasks, 1):
        start = time.perf_counter()
        table = convert(*task)
        seconds = time.perf_counter() - start
        yield table
        if may_fork and count - done > 1 and seconds * (count - done) > _SECONDS_WORTH_WORKERS:
            yield from ordered_map(convert, tasks, cores)


def _collect(workers: list["_Worker"]) -> dict[int, pa.Table | Exception]:
    """Wait for at least one result. A dead worker's pipe is ready too."""
    ready = wait([end for worker in workers for end in (worker.pipe, worker.process.sentinel)])
    return dict(worker.receive() for worker in workers if worker.pipe in ready or worker.process.sentinel in ready)


class _Worker:
    """One process, and the pipe to it."""

    def __init__(self, convert: Convert, siblings: list["_Worker"]) -> None:
        self.pipe, theirs = multiprocess.Pipe()
        # A forked child inherits the parent's ends, and would then never see the parent die.
        inherited = [worker.pipe for worker in (*siblings, self)] if multiprocess.get_start_method() == "fork" else []
        self.process = multiprocess.Process(target=_serve, args=(convert, theirs, inherited), daemon=True)
        self.process.start()
        theirs.close()
        #: Of the task that it is busy with.
        self.number: int | None = None

    def send(self, number: int, chunk: Chunk, first_row: int) -> None:
        self.number = number
        try:
            self.pipe.send((to_bytes(chunk) if isinstance(chunk, pa.Table) else chunk, first_row))
        except OSError as error:
            raise self._died() from error

    def receive(self) -> tuple[int, pa.Table | Exception]:
        number, self.number = self.number, None
        if number is None or not self.pipe.poll():
            raise self._died()
        try:
            failure = self.pipe.recv()
            if failure is None:
                return number, from_bytes(self.pipe.recv_bytes())
        except (EOFError, OSError) as error:
            raise self._died() from error
        pickled, trace = failure
        remote = WorkerError(f"in a worker process:\n{trace}")
        try:
            original = dill.loads(pickled)
        except Exception:
            return number, remote
        original.__cause__ = remote
        return number, original

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _died(self) -> WorkerError:
        self.process.join(5)
        return WorkerError(
            f"a worker process died with exit code {self.process.exitcode}; -9 often means out of memory"
        )


def _serve(convert: Convert, pipe: Connection, inherited: list[Connection]) -> None:
    for end in inherited:
        end.close()
    gc.freeze()  # or each collection would walk, and so copy, all that was inherited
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
