"""The web pages, as static files that poll the API."""
