"""`narrowcast jobs`: the jobs on a server."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from narrowcast.cli.options import AsJson
from narrowcast.cli.tables import list_written, print_table, printable

if TYPE_CHECKING:
    from narrowcast.client import Client
    from narrowcast.client.resources import JobState

app = typer.Typer(name="jobs", help="List, show, cancel and download jobs.", no_args_is_help=True)

LOCAL_SERVER = "http://127.0.0.1:8000"
JobId = Annotated[str, typer.Argument(metavar="ID")]
Server = Annotated[
    str,
    typer.Option(
        metavar="URL", envvar="NARROWCAST_SERVER", help="Its key comes from NARROWCAST_API_KEY."
    ),
]


@app.command("list")
def list_jobs(
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    limit: Annotated[int, typer.Option(min=1, help="The most jobs to print.")] = 20,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with _connect(server) as client:
        jobs = list(itertools.islice(client.jobs(status=status), limit))
    if as_json:
        print(json.dumps([job.model_dump(mode="json") for job in jobs]))
    else:
        print_table(["Id", "Created (UTC)", "Model", "Target", "Status", "Result"], map(_row, jobs))


@app.command()
def show(
    job_id: JobId,
    log: Annotated[bool, typer.Option("--log", help="Also print the job's log.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Show a job, with its report once it has succeeded."""
    from narrowcast.cli.summary import print_summary

    with _connect(server) as client:
        job = client.job(job_id)
        report = client.report(job_id) if job.status == "succeeded" else None
        lines = client.log(job_id) if log else []
    if as_json:
        shown = job.model_dump(mode="json") | {"report": report and report.model_dump(mode="json")}
        if log:
            shown["log"] = [line.model_dump(mode="json") for line in lines]
        print(json.dumps(shown))
        return
    for line in lines:
        for text in line.message.splitlines():
            print(f"{line.time:%H:%M:%S} {line.level:<7} {printable(text)}")
    print(printable(f"Job {job.id} ({job.model_name}): {job.status}"))
    if report is not None:
        print_summary(report)
    elif detail := _outcome(job):
        print(printable(detail))


@app.command()
def cancel(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Stop a queued or running job."""
    with _connect(server) as client:
        job = client.cancel(job_id)
    print(job.model_dump_json() if as_json else f"Cancelled job {job.id}.")


@app.command()
def download(
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="PATH", help="[default: ID.onnx, or the folder ID]"),
    ] = None,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Save a job's tuned model, checked against its hash."""
    with _connect(server) as client:
        result = client.job(job_id).result
        is_folder = result is not None and result.is_folder
        destination = output or Path(job_id if is_folder else f"{job_id}.onnx")
        files = client.download(job_id, destination)
    if as_json:
        print(json.dumps({"files": list(map(str, files))}))
    else:
        print(f"Saved {list_written(files, destination)}")


def _connect(server: str) -> "Client":
    from narrowcast.client import Client

    return Client(server)


def _row(job: "JobState") -> list[str]:
    created = f"{job.created_at:%Y-%m-%d %H:%M}"
    return [job.id, created, job.model_name, job.spec.target, job.status, _outcome(job)]


def _outcome(job: "JobState") -> str:
    result = job.result
    if result is None:
        progress = f"{job.progress:.0%} " if job.status == "running" else ""
        return job.error or f"{progress}{job.message}"
    if result.verdict is None:
        return "no gain"
    speed = "latency not measured" if result.speedup is None else f"{result.speedup:.2f}× speed"
    emulated = "emulated, " if result.emulated else ""
    return f"{result.verdict}, {emulated}{speed}, {result.size_ratio:.2f}× size"
