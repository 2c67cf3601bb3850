"""What scripts/sanitize runs."""
