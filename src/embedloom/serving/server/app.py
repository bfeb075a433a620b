"""The routes, and the limits that a request meets before any model sees it."""

import asyncio
import functools
import json
import logging
import secrets
import time
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from prometheus_client import CONTENT_TYPE_LATEST, Histogram
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from embedloom import __version__
from embedloom.errors import InputError, printable
from embedloom.serving.predictor import Scorer
from embedloom.serving.server import openapi, protocol
from embedloom.serving.server.service import Recommendation, Refusal, Service
from embedloom.serving.server.versions import Served

T = TypeVar("T")

log = logging.getLogger(__name__)

_JSON = "application/json"
_NO_ROUTE = "there is no such route: /docs lists them"
_DECODERS: dict[type, Any] = {
    own: msgspec.json.Decoder(own) for own in (dict, Recommendation, protocol.InferenceRequest)
}
_BODY_SECONDS = 30
# A shorter request is computed on the event loop, in less time than two thread switches take.
_SHORT_BYTES = 8192


class _Request(NamedTuple):
    headers: dict[bytes, bytes]
    path_params: dict[str, str]
    receive: Receive


@dataclass
class _Endpoint:
    """Turns errors into answers. `seconds` gives the histogram for a status, if there is one."""

    methods: list[str]
    respond: Callable[[_Request], Awaitable[Response]]
    seconds: Callable[[int], Histogram] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, request = (
            time.perf_counter(),
            _Request(dict(scope["headers"]), scope["path_params"], receive),
        )
        try:
            if scope["method"] in self.methods:
                response = await self.respond(request)
            else:
                allowed = {"allow": ", ".join(self.methods)}
                response = _json({"error": f"this route takes {self.methods[0]}"}, 405, allowed)
        except InputError as error:
            response = _error(getattr(error, "status", 400), str(error))
        except Exception:
            log.exception("A request to %r failed", scope["path"])
            response = _error(500, "the server failed; its log has the cause")
        if self.seconds:
            self.seconds(response.status_code).observe(time.perf_counter() - start)
        await response(scope, receive, send)


class App:
    """Answers HTTP requests from a `Service`.

    Attributes:
        asgi: The ASGI application.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._settings, self._held = service, service.settings, 0
        self._pool = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
        )
        models = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
        routes = [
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
        ]
        # A bare router: beside so short a prediction, even the default middleware shows.
        self.asgi = Router(routes, redirect_slashes=False, default=_error(404, _NO_ROUTE))

    def _get(self, path: str, answer: Callable[[_Request], Any], public: bool = False) -> Route:
        async def respond(request: _Request) -> Response:
            if not public:
                self._check_token(request)
            result = answer(request)
            return result if isinstance(result, Response) else _json(result)

        return Route(path, _Endpoint(["GET", "HEAD"], respond))

    def _post(self, path: str, name: str, answer: Callable[[_Request, bytes], Response]) -> Route:
        has_ranker, limit = "ranker" in self._service.followers, self._settings.max_queue
        short = _SHORT_BYTES if has_ranker and name != "recommend" else 0

        async def respond(request: _Request) -> Response:
            self._check_token(request)
            if self._held >= limit:
                raise Refusal(429, f"the queue is at its limit of {limit:,} requests (--max-queue)")
            self._held += 1
            try:
                if len(body := await self._read_body(request)) > short:
                    return await asyncio.wrap_future(self._pool.submit(answer, request, body))
                await asyncio.sleep(0)  # All that have arrived are admitted or refused first.
                return answer(request, body)
            finally:
                self._held -= 1

        seconds = functools.cache(functools.partial(self._service.metrics.seconds.labels, name))
        return Route(path, _Endpoint(["POST"], respond, seconds))

    def _check_token(self, request: _Request) -> None:
        if (token := self._settings.token) is not None:
            scheme, _, given = request.headers.get(b"authorization", b"").partition(b" ")
            if not (secrets.compare_digest(given, token.encode()) and scheme.lower() == b"bearer"):
                raise Refusal(401, "send the server's token, as Authorization: Bearer TOKEN")

    async def _read_body(self, request: _Request) -> bytes:
        parts, size, has_more = [], 0, True
        self._check_bytes(int(request.headers.get(b"content-length", 0)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while has_more:
                    if (message := await request.receive())["type"] == "http.disconnect":
                        raise TimeoutError
                    parts.append(message.get("body", b""))
                    self._check_bytes(size := size + len(parts[-1]))
                    has_more = message.get("more_body", False)
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
        body, encoding = b"".join(parts), request.headers.get(b"content-encoding", b"identity")
        if encoding == b"identity":
            return body
        if encoding not in (b"gzip", b"deflate"):
            raise Refusal(415, "the Content-Encoding must be gzip or deflate")
        try:
            either_header = zlib.decompressobj(zlib.MAX_WBITS | 32)
            body = either_header.decompress(body, self._settings.max_bytes + 1)
        except zlib.error:
            raise InputError(f"the body is not valid {encoding.decode()}") from None
        self._check_bytes(len(body))
        return body

    def _check_bytes(self, size: int) -> None:
        if size > (limit := self._settings.max_bytes):
            raise Refusal(413, f"the body is over the limit of {limit:,} bytes (--max-bytes)")

    def _predict(self, _: _Request, body: bytes) -> Response:
        served = self._service.served("ranker")
        scores = self._service.score(served, _parse(body, dict))
        return _json(
            {name: own.tolist() for name, own in scores.items()} | {"version": served.version}
        )

    def _recommend(self, _: _Request, body: bytes) -> Response:
        return _json(self._service.recommend(_parse(body, Recommendation)))

    def _infer(self, request: _Request, body: bytes) -> Response:
        served, length = (
            self._named(request),
            request.headers.get(protocol.HEADER_LENGTH.encode(), b""),
        )
        end = int(length) if length.isdigit() and len(length) < 19 else len(body)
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

    def _named(self, request: _Request) -> Served:
        served, given = self._service.served(), request.path_params
        if given["name"] != self._settings.name:
            raise Refusal(404, f"the model here is {self._settings.name!r}, not {given['name']!r}")
        if "version" in given and given["version"] != str(served.version):
            raise Refusal(404, f"version {served.version} is served, not {given['version']!r}")
        return served

    def _ready(self, request: _Request) -> dict[str, Any]:
        self._named(request)
        return {"name": self._settings.name, "ready": True}

    def _describe_model(self, request: _Request) -> dict[str, Any]:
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

    def _metrics(self, _: _Request) -> Response:
        self._service.update_metrics()
        return Response(self._service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


def _describe_server(_: _Request) -> dict[str, Any]:
    return {"name": "embedloom", "version": __version__, "extensions": ["binary_tensor_data"]}


def _parse(body: bytes, schema: type[T]) -> T:
    try:
        return _DECODERS[schema].decode(body)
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
    return _json({"error": printable(message)}, status, headers)
