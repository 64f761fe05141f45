"""Functions from examples, found by searching a grammar. No model is used."""

from .api import Alternative, Synthesis, from_examples, synthesize
