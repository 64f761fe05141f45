"""Code that is sent into a sandbox as text. It needs Python 3.9 and nothing else."""
