"""Runs tests against a version of a program, and searches for a one-line edit that passes them."""

from .trial import Frame, Outcome, Trial, run_tests

__all__ = ["Frame", "Outcome", "Trial", "run_tests"]
