"""Writes pytest files whose assertions were observed, and measures what they cover."""

from .generating import GeneratedTests, MeasuredCoverage, generate_tests
