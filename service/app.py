"""Assembles the API."""

from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI

from narrowcast.service import problems
from narrowcast.service.access import routes as access
from narrowcast.service.access.guard import Guard
from narrowcast.service.access.requirement import KeyRequirement
from narrowcast.service.backend import Backend
from narrowcast.service.dashboard import routes as dashboard
from narrowcast.service.datasets import routes as datasets
from narrowcast.service.dependencies import refuse_unknown_parameters
from narrowcast.service.jobs import results
from narrowcast.service.jobs import routes as jobs
from narrowcast.service.models import routes as models
from narrowcast.service.monitoring import routes as monitoring
from narrowcast.service.reference import routes as reference
from narrowcast.service.uploads.intake import Intake
from narrowcast.service.workers import routes as workers


def create_app(backend: Backend, scratch: Path) -> FastAPI:
    """`scratch` holds uploads until they have been validated."""
    app = FastAPI(
        title="Narrowcast",
        version=version("narrowcast"),
        summary="Accuracy-aware mixed-precision tuning for ONNX models",
        docs_url=None,  # these two pages load scripts from a CDN
        redoc_url=None,
        responses=problems.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    app.state.intake, app.state.scratch = Intake(backend, scratch), scratch
    app.state.key_requirement = KeyRequirement(backend)
    app.add_middleware(Guard, keys=app.state.key_requirement)
    problems.answer_with_problems(app)

    strict = Depends(refuse_unknown_parameters)
    guarded = APIRouter(dependencies=[Depends(access.authorize), strict])
    for feature in (jobs, results, models, datasets, workers, reference, monitoring):
        guarded.include_router(feature.router)
    guarded.include_router(dashboard.report_router)
    app.include_router(guarded)
    app.include_router(access.router, dependencies=[strict])
    app.include_router(monitoring.health_router)
    dashboard.mount(app)
    return app
