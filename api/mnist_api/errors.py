"""The exception that reaches users of the client and the plugin."""


class MnistError(Exception):
    """One line with the cause and the fix."""
