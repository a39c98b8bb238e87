"""Checks the API key of each request, and signs browsers in."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from narrowcast.client.resources import Access
from narrowcast.service.access import keys
from narrowcast.service.backend import Backend
from narrowcast.service.dependencies import TheBackend
from narrowcast.service.errors import ForbiddenError, UnauthorizedError
from narrowcast.service.storage.tables import KeyRow

router = APIRouter(prefix="/v1/session", tags=["access"])

COOKIE = "narrowcast_session"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_BEARER = HTTPBearer(auto_error=False, scheme_name="api_key", description="Needed once one exists")


class Caller(BaseModel):
    keys_required: bool
    access: Access | None = Field(description="Null until the caller signs in")
    key_name: str | None = None


class SignIn(BaseModel):
    api_key: str


async def identify(
    backend: TheBackend,
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
) -> Caller:
    if not await request.app.state.key_requirement.holds():
        return Caller(keys_required=False, access="read-write")
    secret, token = bearer.credentials if bearer else None, request.cookies.get(COOKIE)
    return _caller(await run_in_threadpool(_find_key, backend, secret, token))


TheCaller = Annotated[Caller, Depends(identify)]


async def authorize(caller: TheCaller, request: Request) -> None:
    if caller.access is None:
        raise UnauthorizedError(
            "this server needs a valid API key: send `Authorization: Bearer KEY`, "
            "or set NARROWCAST_API_KEY for the client",
            headers=_CHALLENGE,
        )
    if caller.access == "read-only" and request.method not in ("GET", "HEAD"):
        raise ForbiddenError("this API key is read-only: use a read-write key")


@router.get("")
async def get_session(caller: TheCaller) -> Caller:
    """Whether this server needs a key, and what the caller may do."""
    return caller


@router.post("")
def sign_in(backend: TheBackend, body: SignIn, request: Request, response: Response) -> Caller:
    """Trade an API key for a cookie."""
    with backend.database.write() as session:
        key = keys.key_by_secret(session, body.api_key.strip())
        if key is None:
            raise UnauthorizedError(
                "that API key is unknown or revoked: `narrowcast keys create` makes one",
                headers=_CHALLENGE,
            )
        token = keys.sign_in(session, key)
    response.set_cookie(
        COOKIE,
        token,
        max_age=int(keys.SIGN_IN_LIFETIME.total_seconds()),
        httponly=True,
        samesite="strict",
        # Behind a proxy that ends TLS, only the browser's Origin shows it.
        secure=request.headers.get("Origin", request.url.scheme).startswith("https"),
    )
    return _caller(key)


@router.delete("", status_code=204)
def sign_out(backend: TheBackend, request: Request, response: Response) -> None:
    with backend.database.write() as session:
        keys.sign_out(session, request.cookies.get(COOKIE, ""))
    response.delete_cookie(COOKIE)


def _find_key(backend: Backend, secret: str | None, token: str | None) -> KeyRow | None:
    with backend.database.read() as session:
        if secret:
            return keys.key_by_secret(session, secret)
        return keys.key_by_token(session, token) if token else None


def _caller(key: KeyRow | None) -> Caller:
    if key is None:
        return Caller(keys_required=True, access=None)
    return Caller(keys_required=True, access=key.access, key_name=key.name)
