"""A review as text, SARIF or a page."""
