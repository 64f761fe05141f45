"""Analysis that runs the code, always in a sandbox: time, memory, coverage, growth and tests."""
