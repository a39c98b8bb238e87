"""Turns text into a model's token inputs."""
