"""Reads samples, fits them to a model's inputs, splits them and buckets them."""
