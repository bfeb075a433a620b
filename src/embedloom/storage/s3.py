"""A folder in S3: its objects, its lock, and copies of its files on this machine.

boto3 finds the credentials, and retries what S3's docs say to: lost connections, timeouts,
throttling and errors 500 to 504, with exponential backoff and jitter. Nothing here sees a secret.
"""

import contextlib
import functools
import itertools
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

import boto3
import xxhash
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from embedloom.errors import InputError
from embedloom.storage import files
from embedloom.storage.checksums import File
from embedloom.storage.files import LOCK_FILE, explained
from embedloom.storage.folders import Folder, files_under, is_transient

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
"""A lock that has not been renewed for so long is a dead writer's."""

_URL = re.compile(r"s3:/+(?P<bucket>[^/?]*)(?P<prefix>[^?]*)(?:\?(?P<query>.*))?", re.I | re.S)
_OPTIONS = "endpoint_override", "scheme", "region"
_ATTEMPTS = 6
_THREADS = 8
_MOST_DELETIONS = 1000
_SECONDS_IN_USE = 300
_MISSING = "NoSuchKey", "404"
# S3 answers 409 if another write to the key came in between, and 404 if the key went.
_LOST_A_RACE = "PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"


class Missing(InputError):
    """An object is not there."""


class Object(NamedTuple):
    """An object as S3 lists it."""

    size: int
    etag: str


def cache_folder() -> Path:
    """Return where this machine keeps its copies of objects."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EMBEDLOOM_CACHE") or home / "embedloom").resolve()


class S3Folder(Folder):
    """The objects under a prefix. Processes on one machine share the copies that they fetch.

    Attributes:
        bucket_id: A relative path that differs between buckets, also those of other endpoints.
    """

    def __init__(self, client: Any, bucket: str, prefix: str) -> None:
        self.client, self.bucket, self.prefix = client, bucket, prefix
        self.bucket_id = Path(xxhash.xxh3_64_hexdigest(client.meta.endpoint_url.encode()), bucket)
        self.root = cache_folder() / "stores" / self.bucket_id / prefix
        self.name = f"s3://{bucket}/{prefix}".rstrip("/")
        self._lease: _Lease | None = None

    @classmethod
    def at(cls, url: str) -> Self:
        """Open `s3://BUCKET/PREFIX`, which may have the options of a URL of data, as in PyArrow."""
        parts = _URL.fullmatch(url)
        assert parts is not None
        options = dict(parse_qsl(parts["query"] or ""))
        endpoint = options.get("endpoint_override")
        # No part of a refused URL is shown, since it may be a secret.
        if not re.fullmatch(r"\w[\w.-]*", parts["bucket"]) or "@" in (endpoint or ""):
            raise InputError(
                "an S3 URL is s3://BUCKET/PREFIX. Give credentials in the environment or in "
                "~/.aws, not in the URL"
            )
        if options.keys() - set(_OPTIONS):
            raise InputError(f"an S3 URL takes only the options {', '.join(_OPTIONS)}")
        if {".", ".."} & set(names := [name for name in parts["prefix"].split("/") if name]):
            raise InputError("an S3 URL cannot have . or .. as a part")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        settings = [(name, own) for name, own in os.environ.items() if name.startswith("AWS_")]
        client = _client(endpoint, options.get("region"), (os.getpid(), *settings))
        return cls(client, parts["bucket"], "/".join(names))

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True, busy: str | None = None) -> Iterator[None]:
        busy = busy or f"{self.name} is being written by another process"
        here = cache_folder() / "locks" / xxhash.xxh3_64_hexdigest(bytes(self.root))
        with files.locked(here, wait=wait, busy=busy), _Lease(self).held(wait, busy) as self._lease:
            yield

    def confirm_lock(self) -> None:
        """Renew the lock. Raises `InputError` if it has lapsed and another writer has taken it."""
        assert self._lease is not None
        self._lease.renew()

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(Missing), self.explained("read", name):
            return bytes(self.client.get_object(**self.address(name))["Body"].read())
        return None

    def write(self, name: str, data: bytes) -> None:
        self.confirm_lock()
        with self.explained("write", name):
            self.client.put_object(**self.address(name), Body=data)

    def sizes(self) -> dict[str, int]:
        return {name: listed.size for name, listed in self.objects().items()}

    def objects(self) -> dict[str, Object]:
        """List the objects, without the lock and those whose names no file could have."""
        start, found = self.address("")["Key"], {}
        with self.explained("list"):
            lister = self.client.get_paginator("list_objects_v2")
            for page in lister.paginate(Bucket=self.bucket, Prefix=start):
                for item in page.get("Contents", ()):
                    name = item["Key"].removeprefix(start)
                    if not any(p in ("", ".", "..") or is_transient(p) for p in name.split("/")):
                        found[name] = Object(item["Size"], item["ETag"])
        return found

    def add(self, staged: Path, name: str) -> None:
        in_threads(lambda own: self.upload(staged / own, f"{name}/{own}"), files_under(staged))
        super().add(staged, name)

    def remove(self, names: Iterable[str]) -> None:
        self.delete(names := list(names))
        self.forget(names)

    def tidy(self) -> None:
        """Nothing is left in S3 but the parts of an upload, which a lifecycle rule removes."""

    def fetch(self, wanted: Iterable[File]) -> None:
        def fetch_one(file: File) -> None:
            path = self.root / file.path
            with explained(f"keep a copy of {self.name}"):
                if not path.exists():
                    # Workers that want the same file wait for the first of them.
                    with files.locked(path.with_name(f".{path.name}.fetch.staging"), wait=True):
                        if not path.exists():
                            self.download(file.path, path)
                os.utime(path)

        in_threads(fetch_one, wanted)

    def forget(self, names: Iterable[str]) -> None:
        super().remove(names)

    def forget_others(self, names: Collection[str]) -> None:
        idle = time.time() - _SECONDS_IN_USE
        copies = files_under(self.root).items()
        self.forget(name for name, stat in copies if name not in names and stat.st_mtime < idle)

    def upload(self, source: Path, name: str) -> None:
        """Store a file, in parts if it is large. The object appears whole or not at all."""
        with self.explained("write", name):
            self.client.upload_file(str(source), **self.address(name))

    def download(self, name: str, target: Path) -> None:
        """Replace a file by an object's contents. Raises `Missing` if there is no such object."""
        with self.explained("read", name), files.atomic_file(target, wait=True) as staged:
            self.client.download_file(Filename=str(staged), **self.address(name))

    def delete(self, names: list[str]) -> None:
        """Delete objects, in no set order."""
        for start in range(0, len(names), _MOST_DELETIONS):
            self.confirm_lock()
            keys = [{"Key": self.address(name)["Key"]} for name in names[start:][:_MOST_DELETIONS]]
            with self.explained("remove from"):
                answer = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": keys})
                # The status is 200 even if some failed. One by one, boto3 retries or raises.
                for failure in answer.get("Errors", ()):
                    self.client.delete_object(Bucket=self.bucket, Key=failure["Key"])

    def address(self, name: str) -> dict[str, str]:
        """Return the arguments that name an object to boto3."""
        return {"Bucket": self.bucket, "Key": f"{self.prefix}/{name}" if self.prefix else name}

    @contextlib.contextmanager
    def explained(self, action: str, name: str = "") -> Iterator[None]:
        """Report what is left after boto3's retries as an `InputError`, with no credential."""
        where = f"{self.name}/{name}".rstrip("/")
        try:
            with explained(f"{action} {where}"):
                yield
        except (ClientError, BotoCoreError, Boto3Error) as error:
            cause = error.__context__ if isinstance(error, Boto3Error) else error
            if _code(cause) in _MISSING:
                raise Missing(f"{where} is missing") from None
            raise InputError(f"cannot {action} {where}: {_describe(cause or error)}") from None


@functools.lru_cache(maxsize=8)
def _client(endpoint: str | None, region: str | None, _process: object) -> Any:
    """Making one takes longer than many requests. A fork, or other settings, need another."""
    attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS}
    config = Config(
        retries={"mode": "standard", **attempts}, connect_timeout=10, max_pool_connections=64
    )
    try:
        session = boto3.Session(region_name=region)
        return session.client("s3", endpoint_url=endpoint, config=config)
    except (BotoCoreError, ValueError) as error:
        # Its message may quote a line of the credentials' file.
        raise InputError(f"the AWS settings are not valid ({type(error).__name__})") from None


def _code(error: BaseException | None) -> str:
    return str(error.response["Error"].get("Code")) if isinstance(error, ClientError) else ""


def _describe(error: BaseException) -> str:
    """By the error's code or class alone: a server's message may repeat the request's headers."""
    if not isinstance(error, ClientError):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__.removesuffix("Error"))
        return f"{words.lower()} error"
    status = error.response["ResponseMetadata"].get("HTTPStatusCode")
    advice = ". Check the credentials and their permissions" if status == 403 else ""
    return f"S3 answered {status} {_code(error)}{advice}"


def in_threads(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Do the work for several items at a time, and stop at the first error."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


class _Lease:
    """S3 has no locks, so the holder keeps rewriting an object, on condition that it is unchanged.

    The object names the holder's machine. A process there that has the local lock knows that the
    holder is dead, and need not wait for the lease to lapse.
    """

    def __init__(self, folder: S3Folder) -> None:
        self._folder, self._address = folder, folder.address(LOCK_FILE)
        self._machine, self._holder = _machine_id(), secrets.token_hex(8)
        self._etag, self._turn, self._count = "", threading.Lock(), itertools.count()

    @contextlib.contextmanager
    def held(self, wait: bool, busy: str) -> Iterator[Self]:
        with self._folder.explained("lock"):
            self._acquire(wait, busy)
        done = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=[done], daemon=True)
        renewer.start()
        try:
            yield self
        finally:
            done.set()
            renewer.join()
            with contextlib.suppress(InputError), self._folder.explained("unlock"):
                self.renew()
                self._folder.client.delete_object(**self._address)

    def renew(self) -> None:
        with self._turn, self._folder.explained("lock"):
            if not self._write(IfMatch=self._etag):
                raise InputError(f"{self._folder.name} was taken over by another writer")

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(InputError):  # The next write finds out, and raises.
                self.renew()

    def _acquire(self, wait: bool, busy: str) -> None:
        first_seen = None
        while not self._write(IfNoneMatch="*"):
            machine, _, etag, age = self._read()
            if etag and (machine == self._machine or age > LEASE_SECONDS):
                if self._write(IfMatch=etag):
                    return
            elif etag and first_seen is None:
                first_seen = etag
                log.info("Waiting to see whether the writer of %s is alive", self._folder.name)
            elif etag and etag != first_seen and not wait:
                raise InputError(busy)
            time.sleep(LEASE_SECONDS / 60)

    def _write(self, **condition: str) -> bool:
        body = f"{self._machine} {self._holder} {next(self._count)}".encode()
        try:
            self._etag = self._folder.client.put_object(**self._address, Body=body, **condition)[
                "ETag"
            ]
            return True
        except ClientError as error:
            if _code(error) not in _LOST_A_RACE:
                raise
        # A write whose answer was lost fails its own condition when it is tried again.
        _, holder, etag, _ = self._read()
        return holder == self._holder and self._write(IfMatch=etag)

    def _read(self) -> tuple[str, str, str, float]:
        """The machine, the holder, the ETag, and the age by S3's own clock. Empty if it is free."""
        try:
            answer = self._folder.client.get_object(**self._address)
        except ClientError as error:
            if _code(error) in _MISSING:
                return "", "", "", 0.0
            raise
        words: list[str] = answer["Body"].read().decode(errors="replace").split()
        machine, holder = [*words, "", ""][:2]
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return machine, holder, answer["ETag"], (now - answer["LastModified"]).total_seconds()


def _machine_id() -> str:
    """The same for processes that share their local locks, and for no others."""
    path = cache_folder() / "machine"
    if not path.exists():
        with files.locked(cache_folder() / "locks" / "machine", wait=True):
            if not path.exists():
                files.write_bytes(path, secrets.token_hex(8).encode())
    return xxhash.xxh3_64_hexdigest(socket.gethostname().encode() + path.read_bytes())
