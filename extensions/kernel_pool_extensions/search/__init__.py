"""Runs tests against a version of a program, and searches for a one-line edit that passes them."""

from .child import preload
from .repair import Case, search
from .trial import run_tests
