"""Streams and events. Work is done at once; clocks tell who is entitled to know that.

A clock maps each stream to how much of its work is known to be over.
"""

import contextlib
import threading
import time

from tests.gpu.simulator import traffic

_lock = threading.RLock()
_local = threading.local()
_host_clock = {}
_issued = {}
_unfinished = []
"""Copies under way: (stream, tick, the pinned tensor, what to do when it is over)."""


def _advance(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


def _host_knows(clock):
    return all(_host_clock.get(stream, 0) >= tick for stream, tick in clock.items())


def _finish(chosen):
    with _lock:
        over = [copy for copy in _unfinished if chosen(*copy[:3])]
        _unfinished[:] = [copy for copy in _unfinished if not chosen(*copy[:3])]
        for *_, finish in over:
            finish()


def _catch_up(clock):
    with _lock:
        _advance(_host_clock, clock)
        _finish(lambda stream, tick, _: _host_knows({stream: tick}))


def _synchronize(clock, cause):
    if not _host_knows(clock):
        traffic.count_wait(cause)
        _catch_up(clock)


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = {}

    def wait_event(self, event):
        with _lock:
            _advance(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _synchronize(dict(self.clock), "Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self.asked, self.time = {}, False, None

    def record(self, stream=None):
        self.clock, self.asked = dict((stream or current_stream()).clock), False
        self.time = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _synchronize(self.clock, "Event.synchronize")

    def query(self):
        """Unless a wait has covered it, an event is over when it is asked the second time."""
        if self.asked:
            _catch_up(self.clock)
        self.asked = True
        return _host_knows(self.clock)

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_local, "stream", _default)


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    _local.stream = chosen or before
    try:
        yield
    finally:
        _local.stream = before


def synchronize(device=None):
    _synchronize(dict(_issued), "synchronize")


def issue(blocks=()):
    """Note a piece of work on the current stream that uses these blocks, and give its moment."""
    current = current_stream()
    for block in blocks:
        if block.filled:
            filler, tick = block.filled
            if max(current.clock.get(filler, 0), _host_clock.get(filler, 0)) < tick:
                raise RuntimeError("a tensor is used without a wait for the stream that fills it")
    with _lock:
        current.clock[current] = _issued[current] = _issued.get(current, 0) + 1
        return current, _issued[current]


def wait(cause):
    """The host waits for the current stream."""
    traffic.count_wait(cause)
    _catch_up(dict(current_stream().clock))


def when_over(pinned, finish):
    with _lock:
        _unfinished.append((*issue(), pinned, finish))


def finish_copies(touches):
    """The device is about to use pinned memory, which its own earlier copies are done with."""
    if _unfinished:
        clock = current_stream().clock
        _finish(lambda stream, tick, pinned: clock.get(stream, 0) >= tick and touches(pinned))
