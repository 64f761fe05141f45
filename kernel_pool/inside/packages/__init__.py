"""Installs packages with uv, from the indexes that pip would use. The host imports this too."""
