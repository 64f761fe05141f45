"""Changes to a project's files, which are checked on a copy before they are applied."""
