"""The server's processes: the socket that they share, their start, and their end."""

import contextlib
import gc
import ipaddress
import logging
import multiprocessing.connection
import os
import re
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import prometheus_client.values
import torch
import uvicorn
from prometheus_client.multiprocess import mark_process_dead

from embedloom.errors import InputError
from embedloom.serving.server.app import App
from embedloom.serving.server.metrics import SHARED_FOLDER
from embedloom.serving.server.service import Service, Settings
from embedloom.serving.server.versions import Follower
from embedloom.signals import StopRequest
from embedloom.storage import PathLike, explained

log = logging.getLogger(__name__)

# Longer than load balancers keep a connection, so that it is never closed as they reuse it.
_KEEP_ALIVE_SECONDS = 620
_DRAIN_SECONDS = 25  # Kubernetes kills after 30.


def serve(
    paths: Sequence[PathLike],
    settings: Settings | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    threads: int = 1,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have begun.

    Args:
        paths: A ranking model, a retrieval model, or one of each. A store is followed.
        settings: The name, the token and the limits.
        host: The address to listen on.
        port: 0 picks a free one, which is logged.
        workers: How many processes answer. They share the rows' memory.
        threads: How many threads each of them computes with.

    Raises:
        InputError: A model cannot be loaded, or the address is taken.
    """
    settings = settings or Settings()
    if not re.fullmatch(r"\w[\w.-]*", settings.name):
        raise InputError("--name takes letters, digits, '_', '.' and '-'")
    if settings.token is not None and not re.fullmatch(r"[!-~]+", settings.token):
        raise InputError("the token must be ASCII without spaces, and not empty")
    torch.set_num_threads(threads)
    gc.freeze()  # The collection after each version need not walk torch's objects.
    # With several workers this one is dropped, but each inherits the kernels that it loaded.
    service = Service(paths, settings)
    with _listen(host, port) as listener, StopRequest() as stop:
        address, port = listener.getsockname()[:2]
        if settings.token is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who reaches this address is answered: set EMBEDLOOM_TOKEN")
        models = (f"version {f.served.version} of the {r}" for r, f in service.followers.items())
        shown = f"[{address}]" if ":" in address else address
        log.info("Serving %s at http://%s:%d", " and ".join(models), shown, port)
        if workers == 1:
            _work(service, listener, lambda: bool(stop.signal))
            return
        del service
        gc.collect()
        supervisor = os.getpid()

        def work() -> None:
            try:
                service = Service(paths, settings)
            except InputError as error:
                sys.exit(f"error: {error}")
            _work(service, listener, lambda: bool(stop.signal) or os.getppid() != supervisor)

        with _shared_metrics():
            _supervise(work, workers, listener, stop)


def _listen(host: str, port: int) -> socket.socket:
    with explained(f"listen on {host}, port {port}"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)


def _work(service: Service, listener: socket.socket, must_stop: Callable[[], bool]) -> None:
    config = uvicorn.Config(
        App(service).asgi,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=1,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server, done = uvicorn.Server(config), threading.Event()

    def follow(follower: Follower) -> None:
        while not done.wait(follower.interval):
            if follower.poll():
                service.update_metrics()
                gc.collect()  # A model has cycles, which keep its files mapped.

    def keep_time() -> None:
        while not must_stop():
            service.update_metrics()
            if done.wait(1):
                return
        server.should_exit = True

    background = [threading.Thread(target=keep_time, daemon=True)]
    for follower in service.followers.values():
        background.append(threading.Thread(target=follow, args=[follower], daemon=True))
    for thread in background:
        thread.start()
    try:
        server.run([listener])
    finally:
        done.set()
        for thread in background:
            thread.join(2)  # Python may abort if it ends while a thread is inside torch.


@contextlib.contextmanager
def _shared_metrics() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="embedloom-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        # The library chose when it was imported.
        prometheus_client.values.ValueClass = prometheus_client.values.get_value_class()
        yield


def _supervise(
    work: Callable[[], None], count: int, listener: socket.socket, stop: StopRequest
) -> None:
    """Keep so many workers running. They are forked, so they share Python's memory too."""
    workers: list[multiprocessing.process.BaseProcess] = []
    try:
        while not stop.signal:
            while len(workers) < count:
                workers.append(multiprocessing.get_context("fork").Process(target=work))
                workers[-1].start()
            multiprocessing.connection.wait([worker.sentinel for worker in workers], 0.1)
            for worker in [worker for worker in workers if not (worker.is_alive() or stop.signal)]:
                log.warning("A worker ended with status %s, and is replaced", worker.exitcode)
                mark_process_dead(worker.pid)
                workers.remove(worker)
                time.sleep(1)
    finally:
        listener.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
