"""Code that runs in a sandbox, on the user's interpreter."""
