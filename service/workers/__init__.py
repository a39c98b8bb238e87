"""The workers, as the database and the API know them."""
