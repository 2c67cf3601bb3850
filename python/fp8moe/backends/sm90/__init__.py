"""The Hopper back end."""
