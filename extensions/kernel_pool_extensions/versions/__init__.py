"""What a project's files held before and after each change, and how to restore any such state."""
