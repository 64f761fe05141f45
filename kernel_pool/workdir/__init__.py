"""Private folders, and the files that go in and out of them."""
