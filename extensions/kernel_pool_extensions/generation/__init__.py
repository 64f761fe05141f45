"""Generates, changes, explains and translates code. The verifier judges every candidate."""

from .api import explain, fix, from_parts, from_spec, generate, modify, translate
from .catalogue import Template, list_templates
from .results import Attempt, Explanation, Generated
