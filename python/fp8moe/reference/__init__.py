"""A plain-torch twin of every op. It is exact about semantics, and slow."""
