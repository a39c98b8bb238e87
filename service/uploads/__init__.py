"""What models and datasets share: receiving, validating, storing and deleting a file."""
