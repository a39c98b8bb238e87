"""The ways to lower one op. A new one is a file here and a line in `registry.py`."""
