"""The error for faults that the operator can mend."""


class SetupError(Exception):
    """Baton cannot start as configured. The message is one line that says what to change."""
