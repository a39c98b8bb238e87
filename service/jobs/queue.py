"""The durable queue. This is the only module that knows DBOS.

Workers of one kind form a pool, with one DBOS queue. A job is *offered* to each pool that could
run it, and the first worker to claim the job's row has it. The row is the truth: a spare offer
does nothing, and a missing one is made again.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy.orm import Session

from narrowcast.client.resources import MAX_PRIORITY
from narrowcast.service.storage.columns import new_id
from narrowcast.service.storage.database import Database, storage_faults
from narrowcast.service.storage.tables import JobRow

_APPLICATION = "narrowcast"
_WORKFLOW = "run_job"
# DBOS's default is a hash of the code, which would strand queued jobs at each upgrade.
_VERSION = "1"
_POLL_SECONDS = 0.2
_SPENT = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]

# With a handler of its own DBOS prints plain text, past the application's logging.
logging.getLogger("dbos").addHandler(logging.NullHandler())


def _address(database: Database) -> str:
    if database.is_sqlite:
        return f"sqlite:///{database.url.database}"
    return database.url.render_as_string(hide_password=False)


def migrate_queue(database: Database) -> None:
    DBOS.migrate(_address(database))


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION,
            lazy=True,
            retry_connection_errors=False,
        )

    def offer(self, session: Session, job: JobRow, pool: str) -> None:
        """Takes effect when `session` commits, together with the job's row."""
        options: EnqueueOptions = {
            "workflow_name": _WORKFLOW,
            "workflow_id": f"{job.id}.{new_id()}",
            "queue_name": pool,
            "app_version": _VERSION,
            # DBOS runs low numbers first. An interrupted job goes ahead of its equals.
            "priority": 2 * (MAX_PRIORITY - job.priority) + (1 if job.attempts else 2),
        }
        self._client.enqueue_in_transaction(session, options, job.id)

    def waiting_offers(self, pool: str) -> dict[str, str]:
        """Each offer that no worker has taken, with its job's id."""
        return {offer: offer.partition(".")[0] for offer in self._offers(pool, ["ENQUEUED"])}

    def prune(self, pool: str, pointless_offers: Iterable[str]) -> None:
        """Delete these offers and the spent ones, so that DBOS's tables do not grow."""
        if offers := [*pointless_offers, *self._offers(pool, _SPENT)]:
            with storage_faults():
                self._client.delete_workflows(offers)

    @contextmanager
    def consume(self, pool: str, worker_id: str, run: Callable[[str], None]) -> Iterator[None]:
        """Call `run` with each offered job's id, one at a time."""
        with storage_faults():
            self._client.register_queue(
                pool, worker_concurrency=1, polling_interval_sec=_POLL_SECONDS
            )
        DBOS(
            config={
                "name": _APPLICATION,
                "system_database_url": _address(self._database),
                "application_version": _VERSION,
                "executor_id": worker_id,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "sys_db_pool_size": 4,
                "log_level": "WARNING",
            }
        )

        @DBOS.step(name="attempt")
        def attempt(job_id: str) -> None:
            run(job_id)

        @DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=5)
        def run_job(job_id: str) -> None:
            attempt(job_id)

        DBOS.listen_queues([pool])
        try:
            with storage_faults():
                DBOS.launch()
            yield
        finally:
            DBOS.destroy(destroy_registry=True)

    def recover(self, dead_worker_ids: list[str]) -> None:
        """Put back the offers that these workers had taken. Only while consuming."""
        with storage_faults():
            DBOS.recover_workflows(dead_worker_ids)

    def close(self) -> None:
        self._client.destroy()

    def _offers(self, pool: str, statuses: list[str]) -> list[str]:
        with storage_faults():
            workflows = self._client.list_workflows(
                queue_name=pool, status=statuses, load_input=False, load_output=False
            )
        return [workflow.workflow_id for workflow in workflows]
