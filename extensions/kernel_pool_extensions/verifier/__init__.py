"""The one judge of proposed code. It analyses a candidate, and runs it in a sandbox."""

from .claims import Claim, Example, examples_of, same
from .verdicts import Evidence, Observed, Verdict
from .verifying import Verifier, dialect_of, with_verifier
