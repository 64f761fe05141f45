"""Runs a notebook again from the first cell that a change affects."""
