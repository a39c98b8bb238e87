"""Run the steps of each command in order."""
