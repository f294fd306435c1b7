"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise an ImportError that names the `extra` which installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{error.name} is not installed. In a checkout of kbvqa-hf, run: pip install ".[{extra}]"'
        ) from error
