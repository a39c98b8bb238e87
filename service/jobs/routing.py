"""Which workers may run a job, and why a queued job waits."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from narrowcast.errors import SpecError
from narrowcast.export import HOW_TO_INSTALL
from narrowcast.service.storage.tables import JobRow, WorkerRow
from narrowcast.targets import TARGETS, kind_of
from narrowcast.targets.base import Target
from narrowcast.targets.cpu import CPU


def pool_of(worker: WorkerRow) -> str:
    """Workers that may run exactly the same jobs share a queue."""
    abilities = sorted(worker.targets) + ["export"] * bool(worker.can_export)
    traits = json.dumps([worker.hardware, sorted(worker.labels), abilities])
    return f"{kind_of(worker.device).name}-{hashlib.sha256(traits.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Fleet:
    """Every registered worker, present or away, at one moment."""

    workers: list[WorkerRow]
    time: datetime
    grace: timedelta

    def is_away(self, worker: WorkerRow) -> bool:
        return worker.gone or self.time - worker.last_seen_at > self.grace

    def may_run(self, worker: WorkerRow, job: JobRow) -> bool:
        return _runs_target(worker, job) and (worker.can_export or not job.needs_export)

    def pools_for(self, job: JobRow) -> set[str]:
        """Pools that are away pick up their queued jobs when they return."""
        present = [worker for worker in self._candidates(job) if not self.is_away(worker)]
        return {pool_of(worker) for worker in present}

    def check_device(self, job: JobRow) -> None:
        """A job that no worker can run, or with a mistyped `device`, would wait for ever."""
        if refusal := self.refusal(job):
            raise SpecError(refusal)
        if job.device is not None and not self._with_device(job):
            raise SpecError(self._describe_mismatch(job))

    def refusal(self, job: JobRow) -> str | None:
        """Say why a job must not wait for a worker that is not registered.

        CPU workers come and go, so a job waits for the first. Those that there are show what the
        next will have installed.
        """
        target, workers = _runs_on(job), self._with_device(job)
        if self._candidates(job) or any(map(_is_untested, workers)):
            return None
        if any(_runs_target(worker, job) for worker in workers):
            return (
                "the model is a checkpoint, and no worker for this job can export one: on a "
                f"worker's machine, {HOW_TO_INSTALL}, and start the worker anew"
            )
        if not target.needs_gpu:
            cause = f'no worker can run target "{job.target}", since none has {target.runtime}'
            return f"{cause}: {_remedy(job)}" if workers else None
        if workers:
            last = max(workers, key=lambda worker: worker.last_seen_at)
            fault = last.faults.get(job.target, "run `narrowcast doctor` there")
            return (
                f'no worker can run target "{job.target}", since its test failed on {last.device} '
                f"of {last.host} ({fault}): restart that worker once it is repaired"
                f"{_or_emulate(job)}"
            )
        if job.device is not None:
            return self._describe_mismatch(job)
        return (
            f'no worker can run target "{job.target}", since none with a '
            f"{target.device_kind.name} device is registered: {_remedy(job)}"
        )

    def message_for(self, job: JobRow) -> str:
        if job.status == "queued":
            return self._why_waiting(job)
        # Only workers take jobs from the dead, so with none left a job stays `running`.
        if job.status == "running" and any(
            worker.id == job.worker_id and self.is_away(worker) for worker in self.workers
        ):
            return "its worker has stopped answering: another will take over, if there is one"
        return job.message

    def _why_waiting(self, job: JobRow) -> str:
        target = _runs_on(job)
        wanted = f"{job.target} worker" if target.needs_gpu else "CPU worker"
        if target.extra is not None:
            wanted += f" with {target.runtime}"
        wanted += " for checkpoints" * job.needs_export
        if job.device is not None:
            wanted += f' that matches "{job.device}"'
        if self.pools_for(job):
            return f"waiting for a free {wanted}"
        awaited = self._candidates(job) or [*filter(_is_untested, self._with_device(job))]
        if not awaited:
            return f"waiting for a {wanted}, but none is registered: {_remedy(job)}"
        last = max(awaited, key=lambda worker: worker.last_seen_at)
        return (
            f"waiting for a {wanted}, but {last.hardware} on {last.host} has been away since "
            f"{last.last_seen_at:%Y-%m-%d %H:%M:%S} UTC: "
            f"{last.faults.get(job.target, _remedy(job))}"
        )

    def _describe_mismatch(self, job: JobRow) -> str:
        known = sorted({name for each in self.workers for name in (each.hardware, *each.labels)})
        return (
            f'no registered worker for target "{job.target}" matches device "{job.device}": '
            f"the workers' hardware and labels are {json.dumps(known, ensure_ascii=False)}"
        )

    def _candidates(self, job: JobRow) -> list[WorkerRow]:
        return [worker for worker in self.workers if self.may_run(worker, job)]

    def _with_device(self, job: JobRow) -> list[WorkerRow]:
        """Return the workers that have the device for a job, whatever their tests have shown."""
        kind = _runs_on(job).device_kind
        return [w for w in self.workers if kind_of(w.device) is kind and _is_device(w, job.device)]


def _runs_on(job: JobRow) -> Target:
    target = TARGETS[job.target]
    return CPU if job.spec["emulate"] and target.needs_gpu else target


def _runs_target(worker: WorkerRow, job: JobRow) -> bool:
    return _is_device(worker, job.device) and _runs_on(job).name in worker.targets


def _is_untested(worker: WorkerRow) -> bool:
    return not worker.targets and not worker.faults


def _remedy(job: JobRow) -> str:
    target = _runs_on(job)
    if target.needs_gpu:
        address = target.device_kind.address(0)
        return f"start `narrowcast worker --device {address}`{_or_emulate(job)}"
    if target.extra is not None:
        return f"on a worker's machine, {target.how_to_install}, and start the worker anew"
    return "start `narrowcast worker`"


def _or_emulate(job: JobRow) -> str:
    if job.is_check or job.spec["confidence"] is not None:
        return ""
    return ", or submit the job with `emulate` for a verdict that is never confirmed"


def _is_device(worker: WorkerRow, device: str | None) -> bool:
    """Whole words only, or `A10` would also mean an A100."""
    if device is None or device.casefold() in map(str.casefold, worker.labels):
        return True
    words = _words(device)
    return bool(words) and f" {words} " in f" {_words(worker.hardware)} "


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
