"""A local S3 server."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import pytest
from moto.server import ThreadedMotoServer


@contextmanager
def open_bucket() -> Iterator[str]:
    """Yield the address of an empty bucket, with the `AWS_*` variables set that reach it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint, name = "http://{}:{}".format(*server.get_host_and_port()), os.urandom(8).hex()
    try:
        httpx.put(f"{endpoint}/{name}").raise_for_status()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT", endpoint)
            patch.setenv("AWS_ALLOW_HTTP", "true")
            patch.setenv("AWS_ACCESS_KEY_ID", "test")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
            yield f"s3://{name}/blobs"
    finally:
        server.stop()
