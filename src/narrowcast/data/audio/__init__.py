"""Turns audio clips into a model's inputs."""
