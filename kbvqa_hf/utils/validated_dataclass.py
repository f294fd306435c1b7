"""Frozen pydantic dataclasses whose errors are one line that names the field."""

import functools
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral
from typing import Annotated, Any, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass


def _convert_integral(value: object) -> object:
    """Accept NumPy's integers, which strict mode rejects together with booleans."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Count = Annotated[int, Field(strict=True, ge=0), BeforeValidator(_convert_integral)]
PositiveCount = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_convert_integral)]
NonNegativeNumber = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Probability = Annotated[NonNegativeNumber, Field(le=1)]


def reject_unknown_names(names: Collection[str], known_names: Collection[str], kind: str = "setting") -> None:
    """Raise a ValueError that suggests the closest of `known_names`, if any of `names` is not among them."""
    for name in sorted(set(names) - set(known_names)):
        suggestion = "".join(f" Did you mean `{match}`?" for match in get_close_matches(name, known_names, 1))
        raise ValueError(f"There is no {kind} `{name}`.{suggestion}")


@dataclass_transform(frozen_default=True)
def validated_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that validates its fields by their annotations."""
    validated_class: Any = dataclass(cls, frozen=True, config=ConfigDict(arbitrary_types_allowed=True))
    initialize, field_names = validated_class.__init__, [field.name for field in fields(validated_class)]

    @functools.wraps(initialize)
    def initialize_with_short_errors(self: T, *args: Any, **kwargs: Any) -> None:
        reject_unknown_names(kwargs, field_names)
        try:
            initialize(self, *args, **kwargs)
        except ValidationError as error:
            detail = error.errors()[0]
            reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
            if not detail["loc"]:  # Raised by `__post_init__`.
                raise ValueError(f"{reason}.") from None
            reason = reason[0].lower() + reason[1:]
            raise ValueError(f"`{detail['loc'][0]}` cannot be {detail['input']!r:.60}: {reason}.") from None

    validated_class.__init__ = initialize_with_short_errors
    return validated_class
