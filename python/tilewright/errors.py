"""The errors that users see."""


class Error(Exception):
    """Base class of every error that Tilewright raises on purpose."""


class CompileError(Error):
    """A kernel is ill-formed, or does not fit the target."""


class LaunchError(Error):
    """A kernel cannot be run with these arguments or on this device."""
