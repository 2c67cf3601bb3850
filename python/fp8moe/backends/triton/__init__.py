"""The back end for Blackwell and Ada."""
