"""`%%ask`: cells that are written in plain language, for a model to turn into code."""
