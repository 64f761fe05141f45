"""Functions from examples, found by searching a grammar. No model is used."""

from .functions import Alternative, Synthesis, from_examples, synthesize
