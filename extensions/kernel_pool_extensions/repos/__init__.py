"""Git repositories, on the git command. Nothing that a checkout holds is run on the host."""
