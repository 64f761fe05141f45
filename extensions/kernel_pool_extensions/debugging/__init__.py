"""Says why code fails, and looks for a repair that the verifier accepts."""
