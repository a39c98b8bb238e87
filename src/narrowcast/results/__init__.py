"""Build what a job hands back: the model, the reason for each op, the frontier and the report."""
