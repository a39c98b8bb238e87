"""Everything that is learnt by running a model, and the store that keeps it."""
