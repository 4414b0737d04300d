"""Awaiting requests: the event loop sleeps on the endpoint's descriptor, with no thread and no timer."""

import asyncio

from ._native import Endpoint, Request, Status


class _Watcher:
    """Drives one endpoint for as long as a task awaits one of its requests."""

    def __init__(self, endpoint: Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        self.endpoint = endpoint
        self.loop = loop
        self.waiting: dict[asyncio.Future[None], Request] = {}
        self.scheduled = False
        self.descriptor = endpoint._descriptor()
        loop.add_reader(self.descriptor, self.schedule)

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
        for future, request in self.waiting.items():
            if not future.done() and request._ended():
                future.set_result(None)
        if not may_sleep:
            self.schedule()

    def forget(self, future: asyncio.Future[None]) -> None:
        del self.waiting[future]
        if not self.waiting and _watchers.get(self.endpoint) is self:
            del _watchers[self.endpoint]
            self.loop.remove_reader(self.descriptor)


_watchers: dict[Endpoint, _Watcher] = {}


async def wait(endpoint: Endpoint, request: Request) -> Status:
    if request.done():
        return request.wait()
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(endpoint)
    if watcher is None or watcher.loop.is_closed():
        watcher = _watchers[endpoint] = _Watcher(endpoint, loop)
    elif watcher.loop is not loop:
        raise RuntimeError("another event loop is awaiting this endpoint. Open an endpoint for each loop.")
    future = loop.create_future()
    watcher.waiting[future] = request
    watcher.schedule()
    try:
        await future
    except asyncio.CancelledError:
        request.cancel()
        raise
    finally:
        watcher.forget(future)
    return request.wait()
