"""Tells the operator's receivers that a job has ended, as Standard Webhooks specifies.

A notice is a row, written with its job's end. Any process that has the receiver's address in its
settings may send it: the API as well as a worker.
"""

import hashlib
import logging
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

import httpx
import sqlalchemy as sa
from pydantic import HttpUrl, SecretStr
from sqlalchemy.orm import Session
from standardwebhooks.webhooks import Webhook

from narrowcast.errors import ServerError
from narrowcast.service.jobs.lifecycle import note
from narrowcast.service.settings import Settings, signing_keys
from narrowcast.service.storage.database import Database, clock, now, take_turn
from narrowcast.service.storage.tables import JobRow, NoticeRow, ReceiverRow

_POLL_SECONDS = 0.25
_TIMEOUT_SECONDS = 15
_STOP_SECONDS = 3
_LONGEST_TRY = timedelta(seconds=4 * _TIMEOUT_SECONDS)
"""After this long, a try's process is taken for dead."""
_MAX_RETRY_AFTER_SECONDS = 24 * 3600
_REGISTER_SECONDS = 3600
_FORGOTTEN_AFTER = timedelta(days=7)

logger = logging.getLogger(__name__)


@contextmanager
def sending_notices(settings: Settings, database: Database) -> Iterator[None]:
    """Send to each receiver in a thread of its own, so that a slow one holds up no other."""
    stopping, threads = threading.Event(), []
    try:
        for url, secrets in zip(settings.webhook_urls, settings.webhook_secrets, strict=True):
            sender = _Sender(database, url, secrets, settings.webhook_retry_seconds)
            sender.register()
            threads.append(threading.Thread(target=sender.run, args=(stopping,), daemon=True))
            threads[-1].start()
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(_STOP_SECONDS)


def forget_old_receivers(session: Session) -> None:
    """Drop the addresses that have left every process's settings, with their unsent notices."""
    take_turn(session, "receivers")
    cutoff = now(session) - _FORGOTTEN_AFTER
    session.execute(sa.delete(ReceiverRow).where(ReceiverRow.last_seen_at < cutoff))
    unsendable = sa.delete(NoticeRow).where(NoticeRow.receiver_id.not_in(sa.select(ReceiverRow.id)))
    for job_id in sorted(session.scalars(unsendable.returning(NoticeRow.job_id))):
        message = "a notice was dropped: no running process has had its address for a week"
        _log(session, job_id, message, logging.WARNING)


class _Outcome(NamedTuple):
    message: str
    level: int
    pause: float | None = None
    """Seconds until the next try, if there is to be one."""
    is_gone: bool = False


class _Sender:
    def __init__(
        self, database: Database, url: HttpUrl, secrets: SecretStr, pauses: Sequence[float]
    ) -> None:
        self._database, self._url, self._pauses = database, str(url), pauses
        self._id = hashlib.sha256(self._url.encode()).hexdigest()[:12]
        self._host = f"{url.host}:{url.port}"  # the rest of an address may be a token
        self._signers = [Webhook(key) for key in signing_keys(secrets)]

    def register(self) -> None:
        """From now on, every process stores a notice for this receiver when it ends a job."""
        with self._database.write() as session:
            take_turn(session, "receivers")
            receiver = session.get(ReceiverRow, self._id) or ReceiverRow(id=self._id, gone=False)
            receiver.last_seen_at = now(session)
            session.add(receiver)
        self._registered = time.monotonic()

    def run(self, stopping: threading.Event) -> None:
        pause = 0.0
        while not stopping.wait(pause):
            try:
                if time.monotonic() - self._registered > _REGISTER_SECONDS:
                    self.register()
                pause = 0 if self._send_next() else _POLL_SECONDS
            except ServerError:  # heartbeats and requests report an outage
                pause = 1
            except Exception:
                logger.exception("sending a notice failed")
                pause = 1

    def _send_next(self) -> bool:
        """Make one try, and return whether any was due."""
        with self._database.read() as session:
            due = sa.select(NoticeRow, ReceiverRow.gone).where(
                NoticeRow.receiver_id == self._id,
                NoticeRow.receiver_id == ReceiverRow.id,
                NoticeRow.due_at <= clock(session),
            )
            found = session.execute(due.order_by(NoticeRow.due_at).limit(1)).first()
        if found is None:
            return False
        notice, is_gone = found
        key = {"job_id": notice.job_id, "receiver_id": self._id}
        with self._database.write() as session:
            taken = session.get(NoticeRow, key, with_for_update=True)
            if taken is None or (taken.tries, taken.due_at) != (notice.tries, notice.due_at):
                return True  # another process was first
            taken.tries, taken.due_at = taken.tries + 1, now(session) + _LONGEST_TRY
        outcome = self._skip() if is_gone else self._try(taken)
        with self._database.write() as session:
            _log(session, notice.job_id, outcome.message, outcome.level)
            if outcome.is_gone:
                session.execute(sa.update(ReceiverRow).filter_by(id=self._id).values(gone=True))
            if outcome.pause is None:
                session.execute(sa.delete(NoticeRow).filter_by(**key))
            else:
                due_at = now(session) + timedelta(seconds=outcome.pause)
                session.execute(sa.update(NoticeRow).filter_by(**key).values(due_at=due_at))
        return True

    def _skip(self) -> _Outcome:
        message = f"no notice to {self._host}, which has answered 410: give it a new address"
        return _Outcome(message, logging.WARNING)

    def _try(self, notice: NoticeRow) -> _Outcome:
        try:
            response = self._post(notice)
        except (httpx.HTTPError, OSError) as error:
            return self._failed(notice, f"no answer from {self._host} ({error})")
        if response.is_success:
            return _Outcome(f"notice delivered to {self._host}", logging.INFO)
        fault = f"{self._host} answered {response.status_code}"
        if response.status_code == httpx.codes.GONE:
            return _Outcome(f"{fault}, so it gets no more notices", logging.ERROR, is_gone=True)
        return self._failed(notice, fault, _seconds_asked(response.headers.get("Retry-After", "")))

    def _failed(self, notice: NoticeRow, fault: str, asked: float = 0) -> _Outcome:
        message = f"try {notice.tries} of a notice failed: {fault}"
        if notice.tries > len(self._pauses):
            return _Outcome(f"{message}; giving up", logging.ERROR)
        pause = max(self._pauses[notice.tries - 1], min(asked, _MAX_RETRY_AFTER_SECONDS))
        pause *= random.uniform(1, 1.1)  # so that the notices of one outage do not return at once
        return _Outcome(f"{message}; trying again in {pause:.0f} s", logging.WARNING, pause)

    def _post(self, notice: NoticeRow) -> httpx.Response:
        """Each try has the same id and new signatures. The answer's body is not read."""
        message_id, moment = f"msg_{notice.job_id}", datetime.now(UTC)
        signatures = (signer.sign(message_id, moment, notice.body) for signer in self._signers)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(moment.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        with httpx.stream(
            "POST", self._url, content=notice.body, headers=headers, timeout=_TIMEOUT_SECONDS
        ) as response:
            return response


def _seconds_asked(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return mktime_tz(date) - time.time()
    return 0


def _log(session: Session, job_id: str, message: str, level: int) -> None:
    if job := session.get(JobRow, job_id, with_for_update=True):
        note(session, job, message, level)
    else:
        logger.log(level, "%s", message, extra={"job_id": job_id})
