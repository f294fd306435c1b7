"""Context for error messages."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def prefix_errors(location: object, *other_types: type[Exception]) -> Iterator[None]:
    """Start the message of a ValueError with `location`, if there is one. `other_types` become ValueErrors too."""
    prefix = f"{location}: " if location else ""
    try:
        yield
    except other_types as error:
        raise ValueError(f"{prefix}{error}") from error
    except ValueError as error:
        if isinstance(error, UnicodeError):  # Its message does not come from `args`.
            raise ValueError(f"{prefix}{error}") from error
        error.args = (f"{prefix}{error}",)
        raise
