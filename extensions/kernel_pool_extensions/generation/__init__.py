"""Code from words, specs and other code. Whatever proposes it, the verifier decides."""

from .api import explain, fix, from_parts, from_spec, generate, modify, translate
from .catalogue import Template, list_templates
from .results import Attempt, Explanation, Generated
