"""Writes pytest files that assert what the code was seen to do, and measures their coverage."""

from .generating import GeneratedTests, MeasuredCoverage, generate_tests
