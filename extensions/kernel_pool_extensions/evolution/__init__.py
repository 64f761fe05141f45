"""Searches for a fitter version of a program. Each candidate runs in a fork of its own."""
