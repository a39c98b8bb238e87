"""The routes that load balancers and Prometheus read."""

import sqlalchemy as sa
from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from narrowcast.service.dependencies import TheBackend
from narrowcast.service.monitoring.metrics import ServiceMetrics

router = APIRouter(tags=["monitoring"])
health_router = APIRouter(tags=["monitoring"])


@health_router.get("/healthz")
def get_health(backend: TheBackend) -> dict[str, str]:
    """200 while the database answers, otherwise 503. Needs no key."""
    with backend.database.read() as session:
        session.execute(sa.select(1))
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(backend: TheBackend) -> PlainTextResponse:
    """Queue depth, job time and workers, in Prometheus's text format."""
    text = generate_latest(ServiceMetrics(backend))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")
