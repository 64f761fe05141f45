"""Reads and writes what users keep: text files, notebooks, requirements and terminal output."""
