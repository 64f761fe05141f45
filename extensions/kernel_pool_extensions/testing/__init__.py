"""Writes pytest files whose assertions were observed, and measures what they cover."""

from .generating import generate_tests
from .results import GeneratedTests, MeasuredCoverage
