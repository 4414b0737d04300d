"""Awaiting requests: the event loop sleeps on the endpoint's descriptor, with no thread and no timer."""

import asyncio
from collections.abc import Generator

from ._native import Endpoint, Request, Status


class _Watcher:
    """Drives one endpoint for as long as a task awaits one of its requests."""

    def __init__(self, endpoint: Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        self.endpoint = endpoint
        self.loop = loop
        self.waiting: dict[int, set[asyncio.Future[None]]] = {}
        self.scheduled = False
        self.descriptor = endpoint._descriptor()
        loop.add_reader(self.descriptor, self.schedule)

    def watch(self, request: Request) -> asyncio.Future[None]:
        future = self.loop.create_future()
        key = request._enqueue()
        self.waiting.setdefault(key, set()).add(future)
        future.add_done_callback(lambda _: self.forget(key, future))
        self.schedule()
        return future

    def schedule(self) -> None:
        if not self.scheduled:
            self.scheduled = True
            self.loop.call_soon(self.step)

    def step(self) -> None:
        self.scheduled = False
        if not self.waiting:
            return
        # Arming comes first, so that whatever ends after the look below wakes the loop.
        may_sleep = self.endpoint._arm()
        for key in self.endpoint._poll():
            for future in self.waiting.get(key, ()):
                if not future.done():
                    future.set_result(None)
        if not may_sleep:
            self.schedule()

    def forget(self, key: int, future: asyncio.Future[None]) -> None:
        self.waiting[key].remove(future)
        if not self.waiting[key]:
            del self.waiting[key]
        if not self.waiting and _watchers.get(self.endpoint) is self:
            del _watchers[self.endpoint]
            self.loop.remove_reader(self.descriptor)


_watchers: dict[Endpoint, _Watcher] = {}


def step(endpoint: Endpoint, request: Request) -> asyncio.Future[None]:
    """Request.send, as of a coroutine: a future for the task to wait on, or the result in a StopIteration."""
    if request.done():
        raise StopIteration(request.wait())
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(endpoint)
    if watcher is None or watcher.loop.is_closed():
        watcher = _watchers[endpoint] = _Watcher(endpoint, loop)
    elif watcher.loop is not loop:
        raise RuntimeError("another event loop is awaiting this endpoint. Open an endpoint for each loop.")
    future = watcher.watch(request)
    future._asyncio_future_blocking = True
    return future


def throw(request: Request, error: BaseException | type[BaseException]) -> None:
    """Request.throw. A task that is cancelled before its first step tells the request only in this way."""
    if isinstance(error, asyncio.CancelledError) or error is asyncio.CancelledError:
        request._abandon()
    raise error


def wait(request: Request) -> Generator[asyncio.Future[None], None, Status]:
    while True:
        try:
            yield request.send(None)
        except StopIteration as end:
            status: Status = end.value
            return status
        except asyncio.CancelledError:
            request._abandon()
            raise
