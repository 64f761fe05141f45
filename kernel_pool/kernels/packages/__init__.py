"""Fetches the packages that a policy adds, from the indexes that the user has set."""
