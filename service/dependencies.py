"""What routes ask FastAPI for."""

from typing import Annotated, get_origin

from fastapi import Depends, Query, Request, params
from fastapi.dependencies.utils import get_flat_params

from narrowcast.errors import InputError
from narrowcast.errors.wording import did_you_mean
from narrowcast.service.backend import Backend


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def refuse_unknown_parameters(request: Request) -> None:
    """FastAPI ignores a misspelt or repeated filter, and so would answer with too much."""
    if not request.query_params:
        return
    fields = get_flat_params(request.scope["route"].dependant)
    known = {f.alias: f.field_info for f in fields if isinstance(f.field_info, params.Query)}
    for name in request.query_params:
        if name not in known:
            raise InputError(
                f"there is no query parameter {name!r:.100}{did_you_mean(name, known)}: "
                f"this route takes {', '.join(known) or 'none'}"
            )
        is_repeated = len(request.query_params.getlist(name)) > 1
        if is_repeated and get_origin(known[name].annotation) is not list:
            raise InputError(f"the query parameter {name!r} is repeated: give it once")


TheBackend = Annotated[Backend, Depends(_backend)]
PageSize = Annotated[int, Query(ge=1, le=200)]
Filter = Annotated[str | None, Query(min_length=1)]
"""An empty one is a script's unset variable."""
