"""A session, its blocking form, and the path that each of its cells takes."""
