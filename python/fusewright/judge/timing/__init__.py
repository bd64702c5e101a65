"""Times candidates and their peers."""
