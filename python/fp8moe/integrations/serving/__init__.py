"""What any serving engine's plugin needs, with no engine imported."""
