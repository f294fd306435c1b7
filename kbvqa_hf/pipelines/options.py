"""The options of a pipeline call."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from kbvqa_hf.processing.processor import BATCH_SIZE
from kbvqa_hf.utils.validated_dataclass import PositiveCount, Probability, validated_dataclass
from kbvqa_hf.utils.validation import validate_choices


def _convert_choices(choices: Any) -> Any:
    return choices if choices is None or isinstance(choices, bool) else validate_choices(choices)


@validated_dataclass
class Options:
    """What a call may set. Given to `pipeline(...)`, they become the defaults of every call."""

    top_k: PositiveCount = 1
    """The maximum number of answers."""
    choices: Annotated[tuple[str, ...] | bool | None, BeforeValidator(_convert_choices)] = None
    """The only possible answers. True uses each row's own `choices`, and False ignores them."""
    effort: Literal["low", "medium", "high"] = "medium"
    """When the reader runs: only if it must, if the captioner is uncertain, or always."""
    min_score: Probability | None = None
    """Omit answers with a lower score. If none is left, `answer` is None."""
    require_citation: bool = False
    """Answer only from `knowledge=`. Where it supports no answer, `answer` is None."""
    explain: bool = False
    """Add `explanation`, a sentence that says why. It changes no answer."""
    return_evidence: bool = False
    """Add `evidence`. It changes no answer."""
    return_prompt_tokens: bool = False
    """Add `prompt_tokens`, the length of the reader's prompt."""
    batch_size: PositiveCount = BATCH_SIZE
    """The number of questions in a batch, which also ends at 32 images."""
    progress: bool = True
    """Show a progress bar once a run of several batches has taken three seconds."""


OPTION_NAMES = tuple(item.name for item in fields(Options))
