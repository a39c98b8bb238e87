"""Serves the dashboard's files, which hold no data and need no key, and reports as pages."""

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles

from narrowcast.service.dashboard.assets import SCHEMA_MODULE, STATIC, plotly_script, schema_script
from narrowcast.service.dashboard.standalone import render_report
from narrowcast.service.dependencies import TheBackend
from narrowcast.service.downloads import attachment
from narrowcast.service.jobs.results import report_of, succeeded
from narrowcast.service.jobs.subject import Subject

router = APIRouter()
report_router = APIRouter(tags=["jobs"])


@router.get("/", include_in_schema=False)
def index() -> FileResponse:
    return FileResponse(STATIC / "index.html")


@router.get(f"/static/{SCHEMA_MODULE}", include_in_schema=False)
def schema() -> Response:
    return Response(schema_script(), media_type="text/javascript")


@router.get("/vendor/plotly.js", include_in_schema=False)
async def chart_library(request: Request) -> Response:
    script = plotly_script()
    # Unlike FileResponse, StaticFiles answers 304 to a browser that has the megabytes already.
    return await StaticFiles(directory=script.parent).get_response(script.name, request.scope)


@report_router.get(
    "/v1/jobs/{job_id}/report.html",
    response_class=Response,
    responses={200: {"content": {"text/html": {}}}},
)
def get_report_page(backend: TheBackend, job_id: str) -> Response:
    """The report as one page that opens without a server."""
    with backend.database.read() as session:
        job = succeeded(session, job_id)
        report, subject = report_of(session, job), Subject.of(job)
    page = render_report(report, subject)
    return HTMLResponse(page, headers=attachment(f"{subject.stem}.report.html"))


def mount(app: FastAPI) -> None:
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=STATIC))
