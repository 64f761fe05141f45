"""Cells that are written in plain language."""
