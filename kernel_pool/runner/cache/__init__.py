"""Skips the notebooks whose last pass still holds."""
