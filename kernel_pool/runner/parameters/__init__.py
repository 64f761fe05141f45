"""Values from outside, given to a notebook as data."""
