"""Metrics are read from the database, so every API process reports the same figures."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import sqlalchemy as sa
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.orm import Session

from narrowcast.client.resources import ACTIVE_STATUSES, JobStatus, WorkerStatus
from narrowcast.service.backend import Backend
from narrowcast.service.jobs.lifecycle import DURATION_BUCKETS
from narrowcast.service.storage.tables import JobRow, JobTotalRow
from narrowcast.service.workers.registry import describe_workers, load_fleet
from narrowcast.targets import DEVICE_KINDS, TARGETS, kind_of


@dataclass(frozen=True)
class ServiceMetrics(Collector):
    backend: Backend

    def collect(self) -> Iterator[Metric]:
        with self.backend.database.read() as session:
            yield _jobs(session, "queued", "narrowcast_queue_depth", "Jobs waiting for a worker")
            yield _jobs(session, "running", "narrowcast_jobs_running", "Jobs being run")
            yield _durations(session)
            yield self._workers(session)

    def _workers(self, session: Session) -> Metric:
        workers = describe_workers(session, load_fleet(session, self.backend.settings))
        counts = Counter((kind_of(worker.device).name, worker.status) for worker in workers)
        gauge = GaugeMetricFamily("narrowcast_workers", "Workers", labels=["device", "status"])
        for device in DEVICE_KINDS:
            for status in get_args(WorkerStatus):
                gauge.add_metric([device, status], counts[device, status])
        return gauge


def _jobs(session: Session, status: JobStatus, name: str, meaning: str) -> Metric:
    counts = Counter(session.scalars(sa.select(JobRow.target).filter_by(status=status)))
    gauge = GaugeMetricFamily(name, meaning, labels=["target"])
    for target in TARGETS:
        gauge.add_metric([target], counts[target])
    return gauge


def _durations(session: Session) -> Metric:
    histogram = HistogramMetricFamily(
        "narrowcast_job_duration_seconds", "Run time of finished jobs", labels=["status"]
    )
    totals = session.scalars(sa.select(JobTotalRow)).all()
    for status in get_args(JobStatus):
        if status not in ACTIVE_STATUSES:
            own = [total for total in totals if total.status == status]
            buckets = [
                (_label(bound), sum(t.jobs for t in own if t.up_to_seconds <= bound))
                for bound in DURATION_BUCKETS
            ]
            histogram.add_metric([status], buckets, sum(total.seconds for total in own))
    return histogram


def _label(bound: float) -> str:
    return "+Inf" if math.isinf(bound) else str(bound)
