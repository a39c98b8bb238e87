"""Reads CSV, JSON Lines and plain text as rows of named cells."""
