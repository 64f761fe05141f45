"""What a run tells people and CI systems."""
