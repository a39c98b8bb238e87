"""The web pages: static files that poll the API, and a report as one file."""
