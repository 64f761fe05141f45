"""Runs tests against a version of a program, and searches for a one-line edit that passes them."""

from .repair import Case, search
from .running import preload, run_tests
