"""What a project's files held before and after each change, and the way between those states."""
