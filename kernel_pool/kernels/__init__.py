"""The host's side of kernels: languages, templates and the link to each sandbox."""
