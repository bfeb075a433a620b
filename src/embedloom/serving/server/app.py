"""The routes, and the limits that a request meets before any model sees it."""

import asyncio
import json
import logging
import secrets
import time
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from embedloom import __version__
from embedloom.errors import InputError
from embedloom.serving.predictor import Scorer
from embedloom.serving.server import openapi, protocol
from embedloom.serving.server.service import Recommendation, Refusal, Service
from embedloom.serving.server.versions import Served

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]

log = logging.getLogger(__name__)

_JSON = "application/json"
_BODY_SECONDS = 30
# A shorter request is computed on the event loop, in less time than two thread switches take.
_SHORT_BYTES = 8192


class App:
    """Answers HTTP requests from a `Service`.

    Attributes:
        asgi: The ASGI application.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._settings, self._held = service, service.settings, 0
        self._pool = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]
        )
        models = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
        self.asgi = Starlette(
            routes=[
                self._post("/predict", "predict", self._predict),
                *(self._post(f"{path}/infer", "infer", self._infer) for path in models),
                self._post("/recommend", "recommend", self._recommend),
                self._get("/v2/health/live", lambda _: {"live": True}, public=True),
                self._get("/v2/health/ready", lambda _: {"ready": True}, public=True),
                *(self._get(f"{path}/ready", self._ready, public=True) for path in models),
                *(self._get(path, self._describe_model) for path in models),
                self._get("/v2", _describe_server),
                self._get("/metrics", self._metrics),
                self._get("/openapi.json", lambda _: openapi.specification(service)),
                self._get("/docs", lambda _: HTMLResponse(openapi.page(service))),
            ],
            exception_handlers={HTTPException: _no_such_route},
        )
        self.asgi.router.redirect_slashes = False

    def _get(self, path: str, answer: Callable[[Request], Any], public: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                if not public:
                    self._check_token(request)
                result = answer(request)
            except Refusal as refusal:
                return _error(refusal.status, str(refusal))
            return result if isinstance(result, Response) else _json(result)

        return Route(path, endpoint)

    def _post(self, path: str, name: str, answer: Callable[[Request, bytes], Response]) -> Route:
        seconds = self._service.metrics.seconds
        succeeded = seconds.labels(name, 200)

        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                response = await self._admit(request, answer, may_be_short=name != "recommend")
            except InputError as error:
                response = _error(getattr(error, "status", 400), str(error))
            except Exception:
                log.exception("A request to %s failed", path)
                response = _error(500, "the server failed; its log has the cause")
            status = response.status_code
            own = succeeded if status == 200 else seconds.labels(name, status)
            own.observe(time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=["POST"])

    async def _admit(
        self, request: Request, answer: Callable[[Request, bytes], Response], may_be_short: bool
    ) -> Response:
        self._check_token(request)
        if self._held >= (limit := self._settings.max_queue):
            raise Refusal(429, f"the queue is at its limit of {limit:,} requests (--max-queue)")
        self._held += 1
        try:
            body = await self._read_body(request)
            if may_be_short and len(body) <= _SHORT_BYTES and "ranker" in self._service.followers:
                await asyncio.sleep(0)  # All that have arrived are admitted or refused first.
                return answer(request, body)
            return await asyncio.wrap_future(self._pool.submit(answer, request, body))
        finally:
            self._held -= 1

    def _check_token(self, request: Request) -> None:
        if (token := self._settings.token) is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.encode("latin-1"), token.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise Refusal(401, "send the server's token, as Authorization: Bearer TOKEN")

    async def _read_body(self, request: Request) -> bytes:
        parts, size, headers = [], 0, request.headers
        self._check_bytes(int(headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    self._check_bytes(size := size + len(part))
                    parts.append(part)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
        body = b"".join(parts)
        if (encoding := headers.get("content-encoding", "identity")) == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise Refusal(415, "the Content-Encoding must be gzip or deflate")
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(
                body, self._settings.max_bytes + 1
            )
        except zlib.error:
            raise InputError(f"the body is not valid {encoding}") from None
        self._check_bytes(len(body))
        return body

    def _check_bytes(self, size: int) -> None:
        if size > (limit := self._settings.max_bytes):
            raise Refusal(413, f"the body is over the limit of {limit:,} bytes (--max-bytes)")

    def _predict(self, _: Request, body: bytes) -> Response:
        served = self._service.served("ranker")
        scores = self._service.score(served, _parse(body, dict[str, Any]))
        return _json(
            {name: own.tolist() for name, own in scores.items()} | {"version": served.version}
        )

    def _recommend(self, _: Request, body: bytes) -> Response:
        return _json(self._service.recommend(_parse(body, Recommendation)))

    def _infer(self, request: Request, body: bytes) -> Response:
        served, length = self._named(request), request.headers.get(protocol.HEADER_LENGTH, "")
        end = int(length) if length.isdecimal() and len(length) < 19 else len(body)
        message = _parse(body[:end], protocol.InferenceRequest)
        lists = served.model.list_names if isinstance(served.model, Scorer) else ()
        inputs = protocol.read_inputs(
            message, memoryview(body)[end:], lists, self._settings.max_rows
        )
        if isinstance(served.model, Scorer):
            outputs = self._service.score(served, inputs)
        else:
            outputs = self._retrieve(served, inputs, message.parameters or {})
        text, binary = protocol.write_response(
            message, self._settings.name, served.version, outputs
        )
        if binary is None:
            return Response(text, media_type=_JSON)
        headers = {protocol.HEADER_LENGTH: str(len(text))}
        return Response(text + binary, headers=headers, media_type="application/octet-stream")

    def _retrieve(
        self, served: Served, inputs: dict[str, Any], parameters: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        """The inputs are the user's lists and features, and the parameters the other options."""
        fields = Recommendation.__struct_fields__
        given = {name: value for name, value in parameters.items() if name in fields}
        for name in inputs.keys() & {"history", "allow", "exclude", "times"}:
            values = np.ravel(np.array(inputs.pop(name), object)).tolist()
            given[name] = [v.decode(errors="replace") if type(v) is bytes else v for v in values]
        wanted = _convert(given | {"features": inputs or None}, Recommendation)
        found = self._service.retrieve(served, wanted, wanted.top)
        ids = np.array(list(map(str, found.ids)), object)
        return {"ids": ids, "scores": np.array(found.scores, np.float32)}

    def _named(self, request: Request) -> Served:
        served, given = self._service.served(), request.path_params
        if given["name"] != self._settings.name:
            raise Refusal(404, f"the model here is {self._settings.name!r}, not {given['name']!r}")
        if "version" in given and given["version"] != str(served.version):
            raise Refusal(404, f"version {served.version} is served, not {given['version']!r}")
        return served

    def _ready(self, request: Request) -> dict[str, Any]:
        self._named(request)
        return {"name": self._settings.name, "ready": True}

    def _describe_model(self, request: Request) -> dict[str, Any]:
        served = self._named(request)
        if isinstance(model := served.model, Scorer):
            inputs = list(map(protocol.describe_input, model.columns))
            outputs = dict.fromkeys(model.score_names, "FP32")
        else:
            inputs = [{"name": "history", "datatype": "BYTES", "shape": [-1]}]
            inputs += map(protocol.describe_input, model.export.users.columns)
            outputs = {"ids": "BYTES", "scores": "FP32"}
        return {
            "name": self._settings.name,
            "versions": [str(served.version)],
            "platform": "embedloom",
            "inputs": inputs,
            "outputs": [{"name": n, "datatype": d, "shape": [-1]} for n, d in outputs.items()],
        }

    def _metrics(self, _: Request) -> Response:
        self._service.update_metrics()
        return Response(self._service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


def _describe_server(_: Request) -> dict[str, Any]:
    return {"name": "embedloom", "version": __version__, "extensions": ["binary_tensor_data"]}


def _parse(body: bytes, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=schema)
    except (ValueError, RecursionError):
        pass
    try:
        # Python's clients write a missing number as NaN, which only its own parser takes.
        values = json.loads(body, parse_constant=lambda word: None if word == "NaN" else word)
        msgspec.json.encode(values)  # It refuses half of a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    return _convert(values, schema)


def _convert(values: Any, schema: type[T]) -> T:
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"the request is not valid: {error}") from None


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, _JSON)


def _error(status: int, message: str) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    return _json({"error": message}, status, headers)


async def _no_such_route(_: Request, error: Any) -> Response:
    message = f"{error.detail.lower()}: /docs lists the routes"
    return _json({"error": message}, error.status_code, error.headers)
