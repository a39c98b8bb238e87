"""What a client needs to know to write a job's options."""
