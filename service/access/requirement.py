"""Whether callers need an API key."""

from fastapi.concurrency import run_in_threadpool

from narrowcast.service.access.keys import has_had_keys
from narrowcast.service.backend import Backend


class KeyRequirement:
    """It holds from the first key on, and for good: revoking the last must not open the server."""

    def __init__(self, backend: Backend) -> None:
        self._database, self._holds = backend.database, backend.settings.require_keys

    async def holds(self) -> bool:
        if not self._holds and await run_in_threadpool(self._finds_a_key):
            self._holds = True
        return self._holds

    def _finds_a_key(self) -> bool:
        with self._database.read() as session:
            return has_had_keys(session)
