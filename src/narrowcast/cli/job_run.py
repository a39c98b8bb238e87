"""Runs the job of `narrowcast tune` or `check`, here or on a server, and writes its results."""

import gc
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast import api
from narrowcast.cli.options import resolve_home
from narrowcast.cli.progress import Show, show_progress
from narrowcast.cli.remote import whole_id
from narrowcast.cli.spec_file import build_spec, read_plan_file
from narrowcast.cli.summary import print_summary
from narrowcast.cli.tables import list_written
from narrowcast.errors import InputError, SpecError
from narrowcast.files.stdout import stdout_to_stderr
from narrowcast.inputs.destinations import check_destination, check_document, check_suits_layout
from narrowcast.inputs.saving import with_digests
from narrowcast.inputs.sources import Attached, Sources, default_destination, gather_sources
from narrowcast.report import Report
from narrowcast.spec import Spec

if TYPE_CHECKING:
    from narrowcast.client.resources import JobState

EXIT_NOT_PASSED = 3
EXIT_WEAK_EVIDENCE = 4


@dataclass(frozen=True)
class Remote:
    url: str | None
    device: str | None
    priority: int | None
    from_job: str | None
    name: str | None
    tags: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    tuned: str | None
    """With this model, the job is a check."""
    data: Path | None
    attached: Attached
    spec: Spec
    spec_file: Path | None
    from_plan: Path | None
    out: Path | None
    force: bool
    reports: Sequence[Path]
    plan: Path | None
    remote: Remote
    home: Path
    as_json: bool


@dataclass(frozen=True)
class _Done:
    report: Report
    files: list[Path]
    job: "JobState | None" = None


def read_request(model: str, flags: Mapping[str, Any]) -> Request:
    """`flags` are a command's parameters, in which a path is still text."""

    def path(name: str) -> Path | None:
        return None if flags.get(name) is None else Path(flags[name])

    start = None if (file := path("from_plan")) is None else read_plan_file(file)[0]
    return Request(
        model=model,
        tuned=flags.get("tuned"),
        data=path("data"),
        attached=Attached(flags["tokenizer"], flags["preprocessor"], flags["labels"]),
        spec=build_spec(path("spec"), {**flags, "from_plan": start}),
        spec_file=path("spec"),
        from_plan=path("from_plan"),
        out=path("out"),
        force=flags.get("force", False),
        reports=list(map(Path, flags["report"] or ())),
        plan=path("plan"),
        remote=Remote(
            flags["server"],
            flags["device"],
            flags["priority"],
            flags.get("from_job"),
            flags["name"],
            flags["tag"] or (),
        ),
        home=resolve_home(path("home")),
        as_json=flags["as_json"],
    )


def run_job(request: Request) -> int:
    """Returns the exit code."""
    _check_flags(request)
    with tempfile.TemporaryDirectory(prefix="narrowcast-") as scratch, stdout_to_stderr():
        sources = gather_sources(
            request.model, request.data, Path(scratch), request.attached, tuned=request.tuned
        )
        if request.spec.layout != "hub" and sources.tuned is None:
            sources = replace(sources, folder=sources.folder or {})
        destination = request.out or default_destination(request.model, sources)
        _check_destinations(request, sources, destination)
        with show_progress() as show:
            run = _run_here if request.remote.url is None else _run_on_server
            done = run(request, sources, destination, show)
    files = [*done.files, *_write_evidence(request, done)]
    passed = done.report.passed
    if request.as_json:
        job_id = done.job and done.job.id
        answer = {"passed": passed, "files": list(map(str, files)), "job_id": job_id}
        print(json.dumps(answer | {"report": done.report.model_dump(mode="json")}))
    else:
        print_summary(done.report)
        if files:
            print(f"Wrote {list_written(files, destination)}")
    for limit in done.report.limits:
        if not limit.met:
            print(_as_flags(limit.message), file=sys.stderr)
    if not done.report.meets_limits:
        return EXIT_NOT_PASSED
    return 0 if passed else EXIT_WEAK_EVIDENCE


def _as_flags(message: str) -> str:
    for name in ("min_speedup", "max_size", "runtime_version"):
        message = message.replace(name, f"--{name.replace('_', '-')}")
    return message


def _check_flags(request: Request) -> None:
    remote = request.remote
    if remote.url is None and (remote.device, remote.priority) != (None, None):
        raise SpecError("--device and --priority choose among a server's workers: add --server")
    if remote.url is None and remote.from_job is not None:
        raise SpecError("--from-job names a server's job: add --server, or use --from-plan")
    if remote.url is None and (remote.name is not None or remote.tags):
        raise SpecError("--name and --tag file a job in a server's history: add --server")
    if request.spec.min_speedup is not None and request.spec.is_emulated:
        raise SpecError("--min-speedup needs a measured latency, which --emulate rules out")
    if (output := request.spec.output or "").lower().endswith((".onnx", ".zip")):
        raise SpecError(f"--output names one of the model's outputs: to write {output}, use -o")


def _check_destinations(request: Request, sources: Sources, destination: Path) -> None:
    inputs = [*sources.originals, *filter(None, [request.spec_file, request.from_plan])]
    taken = []
    if sources.tuned is None:
        check_suits_layout(destination, request.spec.layout)
        check_destination(destination, inputs, sources.folder, force=request.force)
        taken = [destination, Path(f"{destination}.data")]
        taken += [destination / name for name in sources.folder or ()]
    for path in [*request.reports, *filter(None, [request.plan])]:
        check_document(path, inputs)
        place = path.resolve()
        if any(each.resolve().is_relative_to(place) for each in taken):
            raise InputError(f"{path} is named for two results: give each its own file")
        taken.append(path)


def _run_here(request: Request, sources: Sources, destination: Path, show: Show) -> _Done:
    import narrowcast.pipeline.tune  # noqa: F401

    gc.freeze()  # libraries are never garbage, and each of a job's collections would walk them
    settings = {
        "spec": request.spec,
        "cache": api.open_cache(request.home),
        "on_progress": lambda progress: show(progress.stage, progress.fraction, progress.message),
    }
    if sources.tuned is not None:
        return _Done(api.check_sources(sources, settings), [])
    result = api.tune_sources(sources, settings)
    files = result.save(destination, force=request.force)
    return _Done(result.report, files)


def _run_on_server(request: Request, sources: Sources, destination: Path, show: Show) -> _Done:
    from narrowcast.client import Client, OnBytes
    from narrowcast.client.resources import checked_name

    def transfer(stage: str, name: str) -> OnBytes:
        return lambda done, total: show(stage, done / max(total, 1), name)

    remote = request.remote
    with Client(remote.url or "") as client:
        from_job_id = remote.from_job and whole_id(client, "jobs", remote.from_job)
        sent = transfer("upload", "the model")
        model = client.upload_model(
            sources.address or sources.model, name=remote.name, on_progress=sent
        )
        dataset_id = tuned_id = None
        if sources.data is not None:
            sent = transfer("upload", "the data")
            dataset_id = client.upload_dataset(sources.data, on_progress=sent).id
        if sources.tuned is not None:
            sent = transfer("upload", "the tuned model")
            name = checked_name(sources.tuned.name, model.name)
            tuned_id = client.upload_model(sources.tuned, name=name, on_progress=sent).id
        job = client.submit(
            model.id,
            dataset_id,
            request.spec,
            tuned_model_id=tuned_id,
            from_job_id=from_job_id,
            tags=remote.tags,
            priority=remote.priority or 0,
            device=remote.device,
        )
        show("submit", 0, f"job {job.id}")
        try:
            client.wait(
                job.id,
                on_progress=lambda job: show(job.stage or job.status, job.progress, job.message),
            )
        except KeyboardInterrupt:
            print(
                f"Job {job.id} goes on. To stop it: "
                f"narrowcast jobs cancel {job.id} --server {remote.url}",
                file=sys.stderr,
            )
            raise
        if tuned_id is not None:
            return _Done(client.report(job.id), [], job)
        received = transfer("download", "the model")
        files = client.download(job.id, destination, force=request.force, on_progress=received)
        return _Done(with_digests(client.report(job.id), files, destination), files, job)


def _write_evidence(request: Request, done: _Done) -> list[Path]:
    written = [_write(path, _render(request, done, path)) for path in request.reports]
    if request.plan is not None:
        written.append(_write(request.plan, done.report.plan.model_dump_json(indent=2)))
    return written


def _write(path: Path, text: str) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def _render(request: Request, done: _Done, path: Path) -> str:
    if path.suffix.lower() not in (".html", ".htm"):
        return done.report.model_dump_json(indent=2)
    from narrowcast.service.dashboard.standalone import render_report
    from narrowcast.service.jobs.subject import Subject

    if done.job is not None:
        return render_report(done.report, Subject.of(done.job))
    subject = Subject(
        model=_base_name(request.model),
        tuned_model=request.tuned and _base_name(request.tuned),
        data=None if request.data is None else _base_name(request.data),
        time=datetime.now(UTC),
    )
    return render_report(done.report, subject)


def _base_name(source: str | Path) -> str:
    return Path(source).absolute().name
