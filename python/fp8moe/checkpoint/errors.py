"""The error of a checkpoint that cannot be loaded."""


class CheckpointError(ValueError):
    """Its message names the file, the tensor if there is one, and the cause."""

    def __init__(self, *where_and_why: object) -> None:
        super().__init__(": ".join(map(str, where_and_why)))
