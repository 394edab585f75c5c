"""Why a torch call can't be part of a graph. These alone make a call run op by op."""


class CaptureError(Exception):
    """The message completes "It ..."."""


class NeedsValues(CaptureError):
    """The call's course, or the shape of a result, depends on the data."""

    def __init__(self, operand: int | None = None) -> None:
        super().__init__("depends on a tensor's values")
        self.operand = operand
        """Set if torch takes this operand as a plain number."""


class NotAnOp(CaptureError):
    """The call computes no tensor. It is about the tensors that it is given, or about something else."""
