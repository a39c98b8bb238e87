"""The HTTP API and its storage."""
