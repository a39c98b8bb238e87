"""`narrowcast jobs`: the jobs on a server."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from narrowcast.cli.options import AsJson, Force, option
from narrowcast.cli.remote import (
    LOCAL_SERVER,
    Id,
    Limit,
    Server,
    WithTag,
    add_tag_and_delete,
    connect,
    print_records,
    whole_id,
)
from narrowcast.cli.tables import list_written, print_table, printable

if TYPE_CHECKING:
    from narrowcast.client.resources import JobState

app = typer.Typer(
    name="jobs", help="Search, show, cancel, download, tag and delete jobs.", no_args_is_help=True
)


@app.command("list")
def list_jobs(
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    name: Annotated[str | None, option("NAME", "Only those of the model of this name.")] = None,
    tag: WithTag = None,
    job_id: Annotated[str | None, option("ID", "A short id or a whole one.", "--id")] = None,
    since: Annotated[str | None, option("DATE", "Created at this date or time, or later.")] = None,
    before: Annotated[str | None, option("DATE", "Created earlier. Both are in UTC.")] = None,
    limit: Limit = 20,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """List the jobs that match every filter, newest first."""
    with connect(server) as client:
        found = client.jobs(
            status=status, name=name, tag=tag, id=job_id, since=since, before=before
        )
        jobs = list(itertools.islice(found, limit))
    if as_json:
        print_records(jobs)
    else:
        headings = ["Id", "Created (UTC)", "Model", "Target", "Status", "Result", "Tags"]
        print_table(headings, map(_row, jobs))


@app.command()
def show(
    job_id: Id,
    log: Annotated[bool, typer.Option("--log", help="Also print the job's log.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Show a job, with its report once it has succeeded."""
    from narrowcast.cli.summary import print_summary

    with connect(server) as client:
        job_id = whole_id(client, "jobs", job_id)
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
def cancel(job_id: Id, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Stop a queued or running job."""
    with connect(server) as client:
        job = client.cancel(whole_id(client, "jobs", job_id))
    print(job.model_dump_json() if as_json else f"Cancelled job {job.id}.")


@app.command()
def download(
    job_id: Id,
    output: Annotated[
        Path | None, option("PATH", "[default: ID.onnx, or the folder ID]", "--out", "-o")
    ] = None,
    force: Force = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Save a job's tuned model, checked against its hash."""
    with connect(server) as client:
        job = client.job(whole_id(client, "jobs", job_id))
        is_folder = job.result is not None and job.result.is_folder
        destination = output or Path(job_id if is_folder else f"{job_id}.onnx")
        files = client.download(job.id, destination, force=force)
    if as_json:
        print(json.dumps({"files": list(map(str, files))}))
    else:
        print(f"Saved {list_written(files, destination)}")


add_tag_and_delete(app, "jobs")


def _row(job: "JobState") -> list[str]:
    created, tags = f"{job.created_at:%Y-%m-%d %H:%M}", ",".join(job.tags)
    model = f"{job.model_name} v{job.model_version}" if job.model_version else job.model_name
    return [job.id, created, model, job.spec.target, job.status, _outcome(job), tags]


def _outcome(job: "JobState") -> str:
    result = job.result
    if result is None:
        progress = f"{job.progress:.0%} " if job.status == "running" else ""
        return job.error or f"{progress}{job.message}"
    if result.verdict is None:
        return "no gain"
    speed = "latency not measured" if result.speedup is None else f"{result.speedup:.2f}× speed"
    emulated = "emulated, " if result.emulated else ""
    missed = "".join(f", misses {limit}" for limit in result.missed_limits)
    gate = "passed" if result.passed else "not passed"
    return f"{gate}: {result.verdict}, {emulated}{speed}, {result.size_ratio:.2f}× size{missed}"
