"""Runs notebook files on a pool."""
