"""What routes ask FastAPI for."""

from typing import Annotated

from fastapi import Depends, Query, Request

from narrowcast.service.backend import Backend


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


TheBackend = Annotated[Backend, Depends(_backend)]
PageSize = Annotated[int, Query(ge=1, le=200)]
