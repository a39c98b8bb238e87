"""Targets, their kernels, sessions and timing."""
