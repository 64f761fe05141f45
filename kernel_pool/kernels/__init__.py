"""The host's side of kernels: it starts them in sandboxes, and talks to them."""
