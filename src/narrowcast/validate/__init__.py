"""The verdict of the held-out samples, and its bounds."""
