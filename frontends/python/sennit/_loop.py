"""Requests in asyncio: the event loop sleeps on the endpoint's descriptor, with no thread and no timer.

The public functions here are methods of Request, which make it a future.
"""

import asyncio
import contextvars
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from ._errors import CancelledError, Error
from ._native import Endpoint, Request

_PENDING, _OK, _CANCELED = -1, 0, 4  # Of sennit_status.
_NO_MESSAGE = object()


class _CancelledFuture(CancelledError, asyncio.CancelledError):
    """Whoever calls cancel() on a request that is also a future may expect either exception."""


class _Callback(NamedTuple):
    request: Request[Any]
    function: Callable[[Any], object]
    context: contextvars.Context


_Waiter = asyncio.Future[None] | _Callback


class _Watcher:
    """Drives one endpoint for as long as anything waits. It looks only at the requests that have ended."""

    def __init__(self, endpoint: Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        self.endpoint = endpoint
        self.loop = loop
        self.waiting: dict[int, list[_Waiter]] = {}
        self.scheduled = False
        self.descriptor = endpoint._descriptor()
        loop.add_reader(self.descriptor, self.schedule)

    def add(self, request: Request[Any], waiter: _Waiter) -> None:
        request._enqueue()
        self.waiting.setdefault(request._key, []).append(waiter)
        self.schedule()

    def remove(self, request: Request[Any], unwanted: Callable[[_Waiter], bool]) -> int:
        waiters = self.waiting.get(request._key)
        if waiters is None:
            return 0
        kept = self.waiting[request._key] = [waiter for waiter in waiters if not unwanted(waiter)]
        if not kept:
            del self.waiting[request._key]
            request._dequeue()
        if not self.waiting:
            self.schedule()
        return len(waiters) - len(kept)

    def schedule(self) -> None:
        if self.loop.is_closed():
            self.retire()
        elif not self.scheduled:
            self.scheduled = True
            self.loop.call_soon(self.step)

    def step(self) -> None:
        self.scheduled = False
        if not self.waiting:
            self.retire()
            return
        # Arming comes first, so that whatever ends after the look below wakes the loop.
        may_sleep = self.endpoint._arm()
        for key in self.endpoint._poll():
            for waiter in self.waiting.pop(key, ()):
                if isinstance(waiter, _Callback):
                    _announce(self.loop, waiter)
                elif not waiter.done():
                    waiter.set_result(None)
        # The tasks that were woken run before the next step, and mostly await again.
        if not may_sleep or not self.waiting:
            self.schedule()

    def retire(self) -> None:
        if _watchers.get(self.endpoint) is self:
            del _watchers[self.endpoint]
        self.loop.remove_reader(self.descriptor)


# Only its loop keeps a watcher, so the requests that gather() or shield() has left end with that loop.
_watchers: weakref.WeakValueDictionary[Endpoint, _Watcher] = weakref.WeakValueDictionary()


def _watcher_of(request: Request[Any]) -> _Watcher:
    endpoint, loop = request._endpoint, asyncio.get_running_loop()
    watcher = _watchers.get(endpoint)
    if watcher is not None and watcher.loop is loop:
        return watcher
    if watcher is not None and watcher.waiting and not watcher.loop.is_closed():
        raise RuntimeError("another event loop is awaiting this endpoint. Open an endpoint for each loop.")
    watcher = _watchers[endpoint] = _Watcher(endpoint, loop)
    return watcher


def _announce(loop: asyncio.AbstractEventLoop, callback: _Callback) -> None:
    callback.request._announced = True
    loop.call_soon(callback.function, callback.request, context=callback.context)


def wait(request: Request[Any]) -> Generator[Any, None, Any]:
    while not request.done():
        watcher = _watcher_of(request)
        future = watcher.loop.create_future()
        watcher.add(request, future)
        try:
            yield from future
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                request._abandon()
            watcher.remove(request, functools.partial(operator.is_, future))
            raise
    return result(request)


def offer(request: Request[Any]) -> bool | None:
    """Answers asyncio.isfuture(), which is the only sign that wait_for() or the like is taking the request.

    Outside a loop it says no, and asyncio wraps the request in a task of whichever loop it is given.
    """
    if asyncio._get_running_loop() is None:
        return None
    request._is_future = True
    return False


def gather_asks() -> bool:
    """Whether done() was called by gather(), which is told no and then leaves a callback.

    A yes would use up the message in a buffer, although a gather that fails shows the program no result.
    """
    return sys._getframe(1).f_code is asyncio.gather.__code__


def _tell_gather(function: Any, request: Request[Any]) -> None:
    """Has a gather drop its requests as it ends, so that they give back their messages.

    One that has failed is mostly in a cycle with its exception, and would keep them until a collection.
    """
    function(request)
    cell = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True)).get("outer")
    if cell is None:
        return
    gathering = cell.cell_contents
    children = getattr(gathering, "_children", [])
    if gathering.done():
        children.clear()
    else:
        gathering.add_done_callback(lambda _: children.clear())


def get_loop(_request: Request[Any]) -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def add_done_callback(
    request: Request[Any], function: Callable[[Any], object], *, context: contextvars.Context | None = None
) -> None:
    request._is_future = True
    if sys._getframe(1).f_code is asyncio.gather.__code__:
        function = functools.partial(_tell_gather, function)
    callback = _Callback(request, function, contextvars.copy_context() if context is None else context)
    if request._test() == _PENDING:
        _watcher_of(request).add(request, callback)
    else:
        _announce(asyncio.get_running_loop(), callback)


def remove_done_callback(request: Request[Any], function: Callable[[Any], object]) -> int:
    watcher = _watchers.get(request._endpoint)
    if watcher is None:
        return 0
    return watcher.remove(
        request, lambda waiter: isinstance(waiter, _Callback) and waiter.function == function
    )


def cancel(request: Request[Any], msg: object = _NO_MESSAGE) -> bool:
    """Only the cancel of a whole task passes `msg`. Nobody will then take the result, even if it is there."""
    by_task = msg is not _NO_MESSAGE
    if cancelled(request) or (request._announced and not by_task):
        return False
    request._abandon()
    if request._test() != _CANCELED:
        return False
    # A handler of Sennit's errors must not swallow the cancel of a task.
    request._cancelled_as = asyncio.CancelledError if by_task else _CancelledFuture
    request._cancel_message = msg if by_task else None
    return True


def cancelled(request: Request[Any]) -> bool:
    return request._cancelled_as is not None


def _make_cancelled_error(request: Request[Any]) -> BaseException:
    kind = request._cancelled_as or asyncio.CancelledError
    return kind() if request._cancel_message is None else kind(request._cancel_message)


def _outcome(request: Request[Any]) -> int:
    if cancelled(request):
        raise _make_cancelled_error(request)
    status = request._test()
    if status == _PENDING:
        raise asyncio.InvalidStateError("this request is still open. Await it first.")
    return status


def result(request: Request[Any]) -> Any:
    _outcome(request)
    return request.wait()


def exception(request: Request[Any]) -> BaseException | None:
    """A message is not used up by this, but a failure is."""
    if _outcome(request) != _OK:
        try:
            request.wait()
        except Error as error:
            return error.with_traceback(None)
    return None
