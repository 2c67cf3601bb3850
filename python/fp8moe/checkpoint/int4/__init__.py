"""INT4 checkpoints: what their configs say, how each writer packs its tensors, and reading those as `int4`."""
