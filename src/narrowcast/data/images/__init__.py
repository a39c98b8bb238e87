"""Turns image files into a model's input."""
