"""Unpacking, recognising and hashing users' files, within stated limits."""
