"""`State`, which is all that a session is between two cells, with its log and its checkpoints."""
