"""The one exception that users are meant to read."""


class TidegateError(Exception):
    """Something that the user can put right. The message is one line: the cause, then the fix."""
