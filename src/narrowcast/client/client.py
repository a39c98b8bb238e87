"""The client of a Narrowcast server."""

import io
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from narrowcast.client.connection import Connection
from narrowcast.client.resources import (
    ACTIVE_STATUSES,
    JobRequest,
    JobResult,
    JobState,
    JobStatus,
    LogLine,
    Page,
    StoredDataset,
    StoredModel,
    Upload,
)
from narrowcast.errors import DeviceError, InputError, ServerError, SpecError
from narrowcast.files.archive import unpack_zip
from narrowcast.files.hashing import hash_file
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.inputs import hub
from narrowcast.inputs.destinations import check_destination, check_suits_layout
from narrowcast.inputs.packing import packed_dataset, packed_model
from narrowcast.inputs.saving import place_files, place_result, staging_folder
from narrowcast.report import Report, Trial
from narrowcast.spec import Spec
from narrowcast.spec.faults import describe_faults

StrPath = str | os.PathLike[str]
OnBytes = Callable[[int, int], None]
"""Called with the bytes transferred so far and the total."""
Parsed = TypeVar("Parsed")
Collection = Literal["jobs", "models", "datasets"]
Uploads = Literal["models", "datasets"]
Tags = str | Iterable[str]

# The answer to an upload comes only when the server has validated and stored it.
_UPLOAD_TIMEOUT = httpx.Timeout(3600, connect=10)


class Client:
    """Uploads, submits, waits and downloads, and rides out a restart of the server.

    `api_key` defaults to `NARROWCAST_API_KEY`. A request that fails for a passing reason is
    repeated for `retry_seconds`. A refusal raises `InputError`, any other fault `ServerError`.
    """

    def __init__(self, url: str, *, api_key: str | None = None, retry_seconds: float = 120) -> None:
        key = api_key or os.environ.get("NARROWCAST_API_KEY", "")
        self._connection = Connection(url, key.strip(), retry_seconds)

    def upload_model(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        tags: Tags = (),
        on_progress: OnBytes | None = None,
    ) -> StoredModel:
        """Upload a model with its external data, or a model folder, unless the server has it.

        Uploads under one `name` are versions of one model. An `hf://` address is downloaded here
        first: the server fetches nothing. Files that no loader reads stay here, and are logged.
        """
        with tempfile.TemporaryDirectory(prefix="narrowcast-") as scratch:
            source = hub.pin(str(path)) if hub.is_hub_address(path) else None
            with packed_model(
                hub.fetch_model(source, Path(scratch)) if source else Path(path)
            ) as file:
                answer = self._upload("models", file, name, tags, on_progress, source)
        return _parse(StoredModel, answer)

    def upload_dataset(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        tags: Tags = (),
        on_progress: OnBytes | None = None,
    ) -> StoredDataset:
        """Upload a file or a folder, unless the server has it already."""
        with packed_dataset(Path(path)) as file:
            return _parse(StoredDataset, self._upload("datasets", file, name, tags, on_progress))

    def submit(
        self,
        model_id: str,
        dataset_id: str | None = None,
        spec: Spec | None = None,
        *,
        tuned_model_id: str | None = None,
        from_job_id: str | None = None,
        parent_id: str | None = None,
        tags: Tags = (),
        priority: int = 0,
        device: str | None = None,
        idempotency_key: str | None = None,
    ) -> JobState:
        """Queue a job. Calls with the same `idempotency_key` share one job.

        With `tuned_model_id` the job is a check of that model. With `from_job_id` it searches
        only if that job's plan does not hold. `parent_id` names the job that this one reruns.
        """
        options = (spec or Spec()).model_dump(exclude_unset=True)
        links = {
            "tuned_model_id": tuned_model_id,
            "from_job_id": from_job_id,
            "parent_id": parent_id,
        }
        options |= {name: each for name, each in links.items() if each is not None}
        if listed := _listed(tags):
            options["tags"] = listed
        try:
            request = JobRequest(
                **options,
                model_id=model_id,
                dataset_id=dataset_id,
                priority=priority,
                device=device,
            )
        except ValidationError as error:
            raise SpecError(describe_faults(error)) from None
        body = request.model_dump(mode="json", exclude_unset=True)
        return self._create("/v1/jobs", idempotency_key, json=body)

    def wait(
        self,
        job_id: str,
        *,
        timeout: float | None = None,
        on_progress: Callable[[JobState], None] | None = None,
    ) -> JobState:
        """Wait until the job has succeeded, and raise its error if it ends otherwise.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
        started = time.monotonic()
        while True:
            job = self.job(job_id)
            if on_progress is not None:
                on_progress(job)
            if job.status not in ACTIVE_STATUSES:
                _raise_unless_succeeded(job)
                return job
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"job {job.id} is still {job.status} after {timeout:g} seconds")
            time.sleep(0.25 if waited < 60 else 1)

    def job(self, job_id: str) -> JobState:
        return self._get(JobState, _job_path(job_id))

    def jobs(
        self,
        *,
        status: JobStatus | None = None,
        model_id: str | None = None,
        dataset_id: str | None = None,
        name: str | None = None,
        tag: str | None = None,
        id: str | None = None,
        since: date | str | None = None,
        before: date | str | None = None,
    ) -> Iterator[JobState]:
        """The jobs that match every filter, newest first. Pages are fetched as they are needed.

        `name` is the model's, and `id` may be a short id. A time without a zone is in UTC.
        """
        filters = {"status": status, "model_id": model_id, "dataset_id": dataset_id, "name": name}
        filters |= {"tag": tag, "id": id}
        for side, time_given in {"since": since, "before": before}.items():
            filters[side] = None if time_given is None else str(time_given)
        return self._list(Page[JobState], "/v1/jobs", **filters)

    def uploads(
        self, collection: Uploads, *, name: str | None = None, tag: str | None = None
    ) -> Iterator[Upload]:
        """Models or datasets, newest first. With `name`, these are the versions of one."""
        return self._list(Page[Upload], f"/v1/{collection}", name=name, tag=tag)

    def report(self, job_id: str) -> Report:
        return self._get(Report, f"{_job_path(job_id)}/report")

    def trials(self, job_id: str) -> list[Trial]:
        return self._get(list[Trial], f"{_job_path(job_id)}/trials")

    def log(self, job_id: str) -> list[LogLine]:
        return self._get(list[LogLine], f"{_job_path(job_id)}/log")

    def cancel(self, job_id: str) -> JobState:
        return _parse(JobState, self._connection.call("POST", f"{_job_path(job_id)}/cancel"))

    def retry(self, job_id: str) -> JobState:
        """Queue a failed or cancelled job again, as a new job."""
        return self._create(f"{_job_path(job_id)}/retry", None)

    def tag(
        self, collection: Collection, record_id: str, *, add: Tags = (), remove: Tags = ()
    ) -> list[str]:
        """Change the tags of a job, a model or a dataset, and return those that it then has."""
        change = {"add_tags": _listed(add), "remove_tags": _listed(remove)}
        answer = self._connection.call("PATCH", _path(collection, record_id), json=change)
        return _parse(_Tagged, answer).tags

    def rename(self, collection: Uploads, upload_id: str, name: str) -> Upload:
        """Make a model or a dataset the next version of `name`, in its jobs too."""
        path = _path(collection, upload_id)
        return _parse(Upload, self._connection.call("PATCH", path, json={"name": name}))

    def delete(self, collection: Collection, record_id: str) -> None:
        """Delete a finished job, or a model or a dataset that no queued or running job uses."""
        self._connection.call("DELETE", _path(collection, record_id))

    def download(
        self,
        job_id: str,
        destination: StrPath,
        *,
        force: bool = False,
        on_progress: OnBytes | None = None,
    ) -> list[Path]:
        """Save the tuned model, checked against its hash, and return the files written.

        A model folder is written as the folder `destination`, and another result of several files
        beside it. If `destination` ends in `.zip`, either stays one zip. A folder that is not an
        earlier result is replaced only with `force`.
        """
        job, destination = self.job(job_id), Path(destination)
        if (result := job.result) is None:
            raise InputError(f"job {job.id} has status {job.status}, so it has no model")
        check_suits_layout(destination, job.spec.layout)
        check_destination(destination, [], () if result.is_folder else None, force=force)
        with staging_folder(destination) as staging:
            file, unpacked = staging / "download", staging / "files"
            self._download(job.id, result, file, on_progress)
            if result.format != "zip" or destination.suffix.lower() == ".zip":
                return place_files([file], destination)
            unpack_zip(file, unpacked, name="the result", limits=DEFAULT_LIMITS, error=InputError)
            return place_result(unpacked, destination, is_folder=result.is_folder, force=force)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, kind: type[Parsed], path: str, **query: str | None) -> Parsed:
        params = {name: value for name, value in query.items() if value is not None}
        return _parse(kind, self._connection.call("GET", path, params=params))

    def _list(self, page: type[Page[Parsed]], path: str, **filters: str | None) -> Iterator[Parsed]:
        cursor = None
        while True:
            found = self._get(page, path, **filters, cursor=cursor)
            yield from found.items
            if (cursor := found.next_cursor) is None:
                return

    def _create(self, path: str, idempotency_key: str | None, **options: Any) -> JobState:
        headers = {"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex, safe="/:")}
        return _parse(JobState, self._connection.call("POST", path, headers=headers, **options))

    def _upload(
        self,
        collection: Uploads,
        path: Path,
        name: str | None,
        tags: Tags,
        on_progress: OnBytes | None,
        source: str | None = None,
    ) -> bytes:
        try:
            sha256 = hash_file(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        url, tags = f"/v1/{collection}", _listed(tags)
        if known := self._get(Page[Upload], url, sha256=sha256, name=name).items:
            upload = next((upload for upload in known if upload.name == path.name), known[0])
            if tags:
                self.tag(collection, upload.id, add=tags)
            return self._connection.call("GET", f"{url}/{upload.id}")
        file_name = path.name.encode(errors="replace").decode()
        query = {"tag": tags} | {
            k: [v] for k, v in (("name", name), ("source", source)) if v is not None
        }
        with _ReportingFile(path, on_progress) as file:  # httpx rewinds it for each try
            answer = self._connection.call(
                "POST",
                url,
                params=query,
                files={"file": (file_name, file)},
                timeout=_UPLOAD_TIMEOUT,
            )
        if _parse(Upload, answer).sha256 != sha256:
            raise ServerError(f"{path.name} changed on its way to the server: upload it again")
        return answer

    def _download(
        self, job_id: str, result: JobResult, path: Path, on_progress: OnBytes | None
    ) -> None:
        with path.open("wb") as file:

            def resume() -> None:
                headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
                url = f"{_job_path(job_id)}/model"
                with self._connection.open("GET", url, headers=headers) as response:
                    if response.status_code != httpx.codes.PARTIAL_CONTENT:
                        file.seek(0)
                    for data in response.iter_bytes():
                        file.write(data)
                        if on_progress is not None:
                            on_progress(file.tell(), result.size_bytes)

            self._connection.retrying(resume)
        if hash_file(path) != result.sha256:
            raise ServerError(
                f"the model of job {job_id} does not match its hash, and was not saved: "
                "download it again, and if that fails too, run the job again"
            )


class _Tagged(BaseModel):
    tags: list[str]


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, on_progress: OnBytes | None) -> None:
        super().__init__(path)
        self._on_progress, self._size = on_progress, path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if data and self._on_progress is not None:
            self._on_progress(self.tell(), self._size)
        return data


def _job_path(job_id: str) -> str:
    return _path("jobs", job_id)


def _path(collection: Collection, record_id: str) -> str:
    if not (record_id.isascii() and record_id.isalnum()):
        raise InputError(
            f"{record_id!r} is not a {collection.removesuffix('s')}'s id: "
            f"`narrowcast {collection} list` shows them"
        )
    return f"/v1/{collection}/{record_id}"


def _listed(tags: Tags) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)


def _parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        # A newer server may have added fields.
        return TypeAdapter(kind).validate_json(body, extra="ignore")
    except ValidationError as error:
        raise ServerError(
            f"the server's answer is not one that this client knows ({describe_faults(error):.200})"
            ": check the address, or upgrade Narrowcast"
        ) from None


def _raise_unless_succeeded(job: JobState) -> None:
    if job.status == "cancelled":
        raise ServerError(f"job {job.id} was cancelled")
    if job.status == "failed":
        kind = {"bad_input": InputError, "device": DeviceError}.get(job.error_code or "")
        raise (kind or ServerError)(f"job {job.id} failed: {job.error}")
