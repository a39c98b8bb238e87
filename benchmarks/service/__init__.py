"""Fault runs and load figures for docs/operations.md. Each prints JSON, and fails if it misses."""
