"""Which workers may run a job, and why a queued job waits."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from narrowcast.errors import SpecError
from narrowcast.service.storage.tables import JobRow, WorkerRow
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS, kind_of
from narrowcast.targets.cpu import CPU


def pool_of(worker: WorkerRow) -> str:
    """Workers that may run exactly the same jobs share a queue."""
    traits = json.dumps([worker.hardware, sorted(worker.labels), sorted(worker.targets)])
    return f"{kind_of(worker.device).name}-{hashlib.sha256(traits.encode()).hexdigest()[:12]}"


def spec_for(worker: WorkerRow, spec: Spec) -> Spec:
    """Routing has settled whether to emulate, so the engine must not decide again."""
    if not TARGETS[spec.target].needs_gpu:
        return spec
    emulate = not kind_of(worker.device).is_gpu
    return spec.model_copy(update={"emulate": emulate, "require_device": not emulate})


@dataclass(frozen=True)
class Fleet:
    """Every registered worker, present or away, at one moment."""

    workers: list[WorkerRow]
    time: datetime
    grace: timedelta

    def is_away(self, worker: WorkerRow) -> bool:
        return worker.gone or self.time - worker.last_seen_at > self.grace

    def may_run(self, worker: WorkerRow, job: JobRow) -> bool:
        target = CPU.name if self._is_emulated(job) else job.target
        return _is_device(worker, job.device) and target in worker.targets

    def pools_for(self, job: JobRow) -> set[str]:
        """Pools that are away pick up their queued jobs when they return."""
        present = [worker for worker in self._candidates(job) if not self.is_away(worker)]
        return {pool_of(worker) for worker in present}

    def check_device(self, job: JobRow) -> None:
        """A job that no worker can run, or with a mistyped `device`, would wait for ever."""
        if refusal := self.refusal(job):
            raise SpecError(refusal)
        if job.device is not None and not self._candidates(job):
            known = sorted({name for w in self.workers for name in (w.hardware, *w.labels)})
            raise SpecError(
                f'no registered worker for target "{job.target}" matches device "{job.device}": '
                f"the workers' hardware and labels are {json.dumps(known, ensure_ascii=False)}"
            )

    def refusal(self, job: JobRow) -> str | None:
        """Say why a job must not wait. With `require_device` it may, for a worker yet to come."""
        may_wait = job.spec["require_device"] and not job.is_check  # which has it unasked
        fault = None if may_wait else self._why_none_can(job)
        return fault and f'no worker can run target "{job.target}", {fault}'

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
        candidates = self._candidates(job)
        kind = TARGETS[job.target].device_kind
        needs_gpu = kind.is_gpu and not self._is_emulated(job)
        wanted = f"{job.target} worker" if needs_gpu else "CPU worker"
        if job.device is not None:
            wanted += f' that matches "{job.device}"'
        if any(not self.is_away(worker) for worker in candidates):
            return f"waiting for a free {wanted}"
        remedy = "start `narrowcast worker`"
        if needs_gpu:
            command = f"narrowcast worker --device {kind.address(0)}"
            remedy = f"start `{command}`{_or_emulate(job)}"
        if fault := self._why_none_can(job):
            return f"waiting for a {wanted}, but none can run it, {fault}"
        if not candidates:
            return f"waiting for a {wanted}, but none is registered: {remedy}"
        last = max(candidates, key=lambda worker: worker.last_seen_at)
        return (
            f"waiting for a {wanted}, but {last.hardware} on {last.host} has been away since "
            f"{last.last_seen_at:%Y-%m-%d %H:%M:%S} UTC: {last.faults.get(job.target, remedy)}"
        )

    def _why_none_can(self, job: JobRow) -> str | None:
        """Give the reason if each worker with the job's kind of GPU has failed its test."""
        kind = TARGETS[job.target].device_kind
        of_kind = [worker for worker in self.workers if kind_of(worker.device) is kind]
        tried = [worker for worker in of_kind if _is_device(worker, job.device)]
        is_testing = any(not worker.targets and not worker.faults for worker in tried)
        if not tried or is_testing or self._is_emulated(job) or self._candidates(job):
            return None
        last = max(tried, key=lambda worker: worker.last_seen_at)
        fault = last.faults.get(job.target, "run `narrowcast doctor` there")
        return (
            f"since its test failed on {last.device} of {last.host} ({fault}): restart that "
            f"worker once it is repaired{_or_emulate(job)}"
        )

    def _candidates(self, job: JobRow) -> list[WorkerRow]:
        return [worker for worker in self.workers if self.may_run(worker, job)]

    def _is_emulated(self, job: JobRow) -> bool:
        kind = TARGETS[job.target].device_kind
        if not kind.is_gpu or job.spec["require_device"]:
            return False
        return job.spec["emulate"] or all(kind_of(w.device) is not kind for w in self.workers)


def _or_emulate(job: JobRow) -> str:
    return "" if job.is_check else ", or submit the job with `emulate`"


def _is_device(worker: WorkerRow, device: str | None) -> bool:
    """Whole words only, or `A10` would also mean an A100."""
    if device is None or device.casefold() in map(str.casefold, worker.labels):
        return True
    words = _words(device)
    return bool(words) and f" {words} " in f" {_words(worker.hardware)} "


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
