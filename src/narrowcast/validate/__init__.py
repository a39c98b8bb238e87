"""Judge a model on the held-out samples, with confidence bounds on its loss."""
