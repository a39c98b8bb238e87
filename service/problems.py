"""Answers every error with a problem document (RFC 9457)."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from itertools import takewhile
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from narrowcast.client.resources import Problem
from narrowcast.errors import InputError, LimitError, NarrowcastError
from narrowcast.service.errors import HttpError
from narrowcast.spec.faults import join_faults

MEDIA_TYPE = "application/problem+json"
_SCHEMA = {"content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is at fault", **_SCHEMA},
    "5XX": {"description": "The server or its storage is at fault", **_SCHEMA},
}
_UNION_BRANCH = re.compile(
    r"(constrained-)?(int|float|str|bool)|(literal|tuple|dict|function-\w+)\[.*"
)
"""Pydantic puts the branch of a union that it tried into a fault's location."""
_PLAIN_WORDS = {
    r"^Value error, ": "",
    r"^\w+ should": "must",
    r"^Field required": "is missing",
    r", unable to .*|, got a number .*| after validation": "",
    r"a valid (tuple|list)": "a list",
    r"a valid integer": "a whole number",
    r"a valid ": "a ",
}

logger = logging.getLogger(__name__)


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    document = Problem.model_construct(
        title=HTTPStatus(status).phrase, status=status, detail=detail
    )
    return Response(json.dumps(dict(document)), status, headers, MEDIA_TYPE)


def answer_with_problems(app: FastAPI) -> None:
    for kind in (
        NarrowcastError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    match error:
        case HttpError():
            if error.status >= 500:
                logger.error(
                    "%s", error, extra={"method": request.method, "path": request.url.path}
                )
            return problem(error.status, str(error), error.headers)
        case LimitError():
            return problem(413, str(error))
        case InputError():
            return problem(422, str(error))
        case RequestValidationError():
            return problem(422, join_faults(list(map(_describe, _one_per_value(error.errors())))))
        case HTTPException(status_code=404 | 405):
            detail = f"there is no route {request.method} {request.url.path}: see /openapi.json"
            return problem(error.status_code, detail, error.headers)
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return problem(400, "the request broke off, and nothing was stored")
    return problem(500, "the server failed unexpectedly: its log has the details")


def _one_per_value(faults: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Of a union's branches, the one that took the value's type has the most to say."""
    chosen: dict[tuple[object, ...], Mapping[str, Any]] = {}
    for fault in faults:
        place = tuple(takewhile(lambda part: not _UNION_BRANCH.fullmatch(str(part)), fault["loc"]))
        if place not in chosen or not fault["type"].endswith("_type"):
            chosen[place] = {**fault, "loc": place}
    parents = {place[:-1] for place in chosen}  # a list whose item is refused is also too short
    return [fault for place, fault in chosen.items() if place not in parents]


def _describe(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"the body is not valid JSON: {fault['ctx']['error']}"
    if tuple(fault["loc"]) == ("body",) and fault["type"] != "value_error":
        return "the body must be a JSON object, sent with Content-Type: application/json"
    where = ".".join(map(str, fault["loc"][1:]))
    what: str = fault["msg"]
    for pattern, words in _PLAIN_WORDS.items():
        what = re.sub(pattern, words, what)
    if fault["type"] == "extra_forbidden":
        what = "there is no such option"
    elif isinstance(fault["input"], str | int | float):
        what += f", but it is {fault['input']!r:.100}"
    return f"{where}: {what}" if where else what
