"""The OpenAPI description of the server's JSON routes, for the columns of the served version."""

from typing import Any

import msgspec

from embedloom import __version__
from embedloom.data import Column
from embedloom.pages import load_template
from embedloom.serving.predictor import Scorer
from embedloom.serving.server.protocol import InferenceRequest
from embedloom.serving.server.service import Recommendation, Service

_VALUE = {"type": ["string", "number", "boolean", "null"]}
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_VERSION = {"type": "integer", "description": "The version that gave the whole answer."}
_ERRORS = {
    "400": "Bad input. The message names the column.",
    "401": "The token is missing or wrong.",
    "413": "Too many bytes or rows.",
    "429": "The queue is full. Try again.",
}
_OTHER_ROUTES = {
    "/v2/health/live": "Whether the server runs",
    "/v2/health/ready": "Whether it has a model",
    "/v2/models/{name}": "The model's version, inputs and outputs",
    "/metrics": "Metrics for Prometheus",
}


def specification(service: Service) -> dict[str, Any]:
    """Return an OpenAPI 3.1 document."""
    _, schemas = msgspec.json.schema_components(
        [Recommendation, InferenceRequest], ref_template="#/components/schemas/{name}"
    )
    name, paths = service.settings.name, {}
    if isinstance(scorer := service.served().model, Scorer):
        rows = _object({column.name: _column(column) for column in scorer.columns})
        scores = _object(dict.fromkeys(scorer.score_names, _NUMBERS) | {"version": _VERSION})
        paths["/predict"] = _post("Score rows. One value stands for every row.", rows, scores)
    if "retriever" in service.followers:
        ids = {"type": "array", "items": {"type": ["string", "integer"]}}
        found = _object({"ids": ids, "scores": _NUMBERS, "version": _VERSION})
        paths["/recommend"] = _post("One user's best items.", schemas["Recommendation"], found)
    paths[f"/v2/models/{name}/infer"] = _post(
        "The Open Inference Protocol.", schemas["InferenceRequest"], {"type": "object"}
    )
    for path, summary in _OTHER_ROUTES.items():
        answers = {"200": {"description": summary}}
        paths[path.format(name=name)] = {"get": {"summary": summary, "responses": answers}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Embedloom: {name}", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [] if service.settings.token is None else [{"token": []}],
    }


def page(service: Service) -> str:
    """Return the same for people to read."""
    return load_template("serving/server/docs.html", {}, {}).render(api=specification(service))


def _column(column: Column) -> dict[str, Any]:
    value: dict[str, Any] = _VALUE
    if column.kind in ("list", "vector"):
        value = {"anyOf": [_VALUE, {"type": "array", "items": _VALUE}]}
    return {"description": column.summary(), "anyOf": [value, {"type": "array", "items": value}]}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _post(summary: str, request: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    def content(schema: dict[str, Any]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema}}}

    error = content(_object({"error": {"type": "string"}}))
    answers = {"200": {"description": "The answer.", **content(answer)}}
    answers |= {status: {"description": text, **error} for status, text in _ERRORS.items()}
    body = {"required": True, **content(request)}
    return {"post": {"summary": summary, "requestBody": body, "responses": answers}}
