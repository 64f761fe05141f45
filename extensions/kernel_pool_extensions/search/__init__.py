"""Runs tests against a version of a program, and searches for a one-line edit that passes them."""

from .repair import Case, Progress, Suggestion, search
from .suspicion import Suspect
from .trial import Frame, Outcome, Trial, run_tests
