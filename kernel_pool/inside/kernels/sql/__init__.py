"""The SQL kernel, on DuckDB."""

from .kernel import build
