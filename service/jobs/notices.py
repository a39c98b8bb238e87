"""Tells the operator's receivers that a job has ended, as Standard Webhooks specifies."""

import hashlib
import json
import logging
import random
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import httpx
from sqlalchemy.orm import Session
from standardwebhooks.webhooks import Webhook

from narrowcast.client.resources import JobState
from narrowcast.errors import ServerError
from narrowcast.service.jobs.lifecycle import note
from narrowcast.service.jobs.queue import Delivery, JobQueue
from narrowcast.service.settings import Settings
from narrowcast.service.storage.database import Database
from narrowcast.service.storage.tables import JobRow

_TIMEOUT_SECONDS = 15
_MAX_RETRY_AFTER_SECONDS = 24 * 3600

logger = logging.getLogger(__name__)


class _Receiver(NamedTuple):
    url: str
    host: str
    """Only this is shown, since the rest of an address may be a token."""
    signer: Webhook


class Notices:
    def __init__(self, settings: Settings, database: Database, queue: JobQueue) -> None:
        self._pauses, self._database, self._queue = settings.webhook_retry_seconds, database, queue
        self._receivers = {
            hashlib.sha256(str(url).encode()).hexdigest()[:12]: _Receiver(
                str(url), f"{url.host}:{url.port}", Webhook(secret.get_secret_value())
            )
            for url, secret in zip(settings.webhook_urls, settings.webhook_secrets, strict=True)
        }

    def announce(self, session: Session, job: JobRow) -> None:
        """Queue a notice for each receiver, in the transaction that ends the job."""
        if not self._receivers:
            return
        state = JobState.model_validate(job, from_attributes=True)
        data = state.model_dump(mode="json", exclude={"spec"})  # which can hold a whole plan
        event = {"type": f"job.{job.status}", "timestamp": data["finished_at"], "data": data}
        body = json.dumps(event, separators=(",", ":"))
        for receiver in self._receivers:
            delivery = Delivery(job_id=job.id, receiver=receiver, body=body, number=1)
            self._queue.send(session, delivery)

    def deliver(self, delivery: Delivery) -> float | None:
        """Make one try, and return the seconds until the next one, if there is to be one."""
        number = delivery["number"]
        pause = self._pauses[number - 1] if number <= len(self._pauses) else None
        if (receiver := self._receivers.get(delivery["receiver"])) is None:
            fault = "its address is not among this worker's NARROWCAST_WEBHOOK_URLS"
            return self._failed(delivery, fault, pause)
        try:
            response = _post(receiver, delivery)
        except (httpx.HTTPError, OSError) as error:
            return self._failed(delivery, f"no answer from {receiver.host} ({error})", pause)
        if response.is_success:
            self._log(delivery, f"notice delivered to {receiver.host}", logging.INFO)
            return None
        if response.status_code == httpx.codes.GONE:
            pause = None
        if pause is not None and (wish := response.headers.get("Retry-After", "")).isdecimal():
            pause = max(pause, min(float(wish), _MAX_RETRY_AFTER_SECONDS))
        return self._failed(delivery, f"{receiver.host} answered {response.status_code}", pause)

    def _failed(self, delivery: Delivery, fault: str, pause: float | None) -> float | None:
        if pause is not None:  # so that the notices of one outage do not all return at once
            pause *= random.uniform(1, 1.1)
        outlook = "giving up" if pause is None else f"trying again in {pause:.0f} s"
        message = f"try {delivery['number']} of a notice failed: {fault}; {outlook}"
        self._log(delivery, message, logging.ERROR if pause is None else logging.WARNING)
        return pause

    def _log(self, delivery: Delivery, message: str, level: int) -> None:
        """Raising here would end the tries."""
        with suppress(ServerError), self._database.write() as session:
            if job := session.get(JobRow, delivery["job_id"], with_for_update=True):
                note(session, job, message, level)
                return
        logger.log(level, "%s", message, extra={"job_id": delivery["job_id"]})


def _post(receiver: _Receiver, delivery: Delivery) -> httpx.Response:
    """Each try has the same id and a new signature. The answer's body is not read."""
    message_id, time, body = f"msg_{delivery['job_id']}", datetime.now(UTC), delivery["body"]
    headers = {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(time.timestamp())),
        "webhook-signature": receiver.signer.sign(message_id, time, body),
    }
    with httpx.stream(
        "POST", receiver.url, content=body, headers=headers, timeout=_TIMEOUT_SECONDS
    ) as response:
        return response
