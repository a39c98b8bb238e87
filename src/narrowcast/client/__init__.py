"""The HTTP client, and the records that it shares with the service."""

from narrowcast.client.client import Client, OnBytes

__all__ = ["Client", "OnBytes"]
