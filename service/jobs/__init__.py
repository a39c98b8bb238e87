"""Jobs: their submission, routing, life cycle and results."""
