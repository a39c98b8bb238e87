"""A user's model and data, from a path, a zip or the Hub, checked and packed."""
