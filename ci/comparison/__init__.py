"""The parts of `ci/compare`."""


class CompareError(Exception):
    """A failure to report to the user without a traceback."""
