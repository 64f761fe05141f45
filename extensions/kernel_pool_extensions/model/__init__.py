"""A client for any OpenAI-compatible endpoint. It runs on the host, where the key stays."""

from .chat import ROUNDS, Budget, Chat
from .client import Model, required
from .failures import BudgetSpent, ModelFailed
from .replies import Reply, fenced
