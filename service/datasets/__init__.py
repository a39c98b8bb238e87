"""Uploaded sample data."""
