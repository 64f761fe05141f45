"""A project's named steps, each in a sandbox, and a change's way through them to a pull request."""
