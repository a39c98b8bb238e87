"""Measure models by running them, and store the results."""
