"""A client for any OpenAI-compatible endpoint. It runs on the host, where the key stays."""

from .chat import ROUNDS, Budget, BudgetSpent, Chat, Model, ModelFailed, required
from .replies import Reply, fenced
