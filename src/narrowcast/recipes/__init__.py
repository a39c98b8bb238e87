"""A recipe is a way to lower one op. To add one, add a file here and a line in `registry.py`."""
