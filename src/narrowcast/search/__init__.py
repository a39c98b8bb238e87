"""Probe, price, solve and verify."""
