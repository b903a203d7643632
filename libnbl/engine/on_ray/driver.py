"""Ray's driver in a process of its own, for a study that is run from someone else's program.

Starting Ray changes signal handlers, `HOME` and the exception hook, and fixes Ray's token and network settings for the
life of the process. A notebook must keep its own, so a child process connects instead and is sent the executor's calls.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from libnbl.child_process import in_child
from libnbl.engine.executor import Capacity, Executor, Handle, Task
from libnbl.engine.on_ray.executor import connect
from libnbl.errors import RunError


class _Forwarding(Executor):
    def __init__(self, connection: Connection, is_local: bool) -> None:
        self._connection, self.is_local = connection, is_local
        self._answers: dict[int, Future[Any]] = {}
        self._numbers = count()
        self.reader = threading.Thread(target=self._read_answers, daemon=True)
        self.reader.start()

    def _read_answers(self) -> None:
        for number, failed, value in _messages(self._connection):
            answer = self._answers.pop(number)
            (answer.set_exception if failed else answer.set_result)(value)
        for answer in list(self._answers.values()):
            answer.set_exception(RunError("the process that drives Ray has died"))

    async def _call(self, method: str, *arguments: Any) -> Any:
        answer = self._answers[number := next(self._numbers)] = Future()
        answer.set_running_or_notify_cancel()  # It cannot be cancelled now, so the reader may always fill it.
        self._connection.send_bytes(cloudpickle.dumps((number, method, arguments)))
        return await asyncio.wrap_future(answer)

    async def capacity(self) -> Capacity:
        capacity: Capacity = await self._call("capacity")
        return capacity

    async def run(self, task: Task) -> Any:
        return await self._call("run", task)

    async def release(self, handle: Handle) -> None:
        await self._call("release", handle)

    async def request_gpus(self) -> None:
        await self._call("request_gpus")

    async def on_every_node(self, task: Task) -> list[tuple[str, Any]]:
        return list(await self._call("on_every_node", task))


@contextmanager
def connect_in_child(address: str | None, gpus: int | None, cpus: int | None = None) -> Iterator[Executor]:
    """Do as `connect` does, and leave this process as it was. The child ends with this block, or with this process."""
    with in_child(serve) as ours:
        try:
            ours.send((address, gpus, cpus))
            if isinstance(is_local := next(_messages(ours), RunError("Ray's driver did not start")), Exception):
                raise is_local
            yield _Forwarding(ours, is_local)
        finally:
            with suppress(OSError):
                ours.send(None)


def serve(connection: Connection) -> None:
    """Run the child's side: connect to Ray, and answer calls until the parent has finished or died."""

    def reply(message: object) -> None:
        with suppress(OSError):
            connection.send_bytes(cloudpickle.dumps(message))

    try:
        with connect(*connection.recv()) as executor:
            reply(executor.is_local)
            asyncio.run(_answer(executor, _messages(connection), reply))
    except (ValueError, OSError) as error:
        reply(error)


async def _answer(executor: Executor, calls: Iterator[Any], reply: Callable[[object], None]) -> None:
    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply((number, False, await getattr(executor, method)(*arguments)))
        except Exception as error:
            reply((number, True, error))

    running = set()
    while call := await asyncio.to_thread(next, calls, None):
        running.add(task := asyncio.create_task(answer(*call)))
        task.add_done_callback(running.discard)


def _messages(connection: Connection) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        while True:
            yield connection.recv()
