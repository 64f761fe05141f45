"""The review of files and whole projects."""
