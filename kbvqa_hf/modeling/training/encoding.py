"""Tokenizing training examples, with the `PromptBuilder` that the pipeline uses."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kbvqa_hf.modeling.training.examples import TrainingExample, compute_answer_distribution
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.processing.prompts import PromptBuilder


@dataclass(frozen=True)
class Completion:
    token_ids: tuple[int, ...]
    """An answer and its end token."""
    weight: float
    """The answer's probability among the references. 0 marks a hard negative."""


@dataclass(frozen=True)
class TokenizedExample:
    prompt_ids: tuple[int, ...]
    completions: tuple[Completion, ...]
    kind: str = "photo"
    references: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        """The length of the prompt with its longest completion."""
        return len(self.prompt_ids) + max((len(completion.token_ids) for completion in self.completions), default=0)

    @property
    def token_count(self) -> int:
        """The number of input tokens: the prompt once, and each completion without its end token."""
        return len(self.prompt_ids) + sum(len(completion.token_ids) - 1 for completion in self.completions)

    @property
    def loss_weight(self) -> float:
        """The number of target tokens, each counted by its completion's weight."""
        return sum(completion.weight * len(completion.token_ids) for completion in self.completions)

    @property
    def has_negatives(self) -> bool:
        return any(not completion.weight for completion in self.completions)


@dataclass(frozen=True)
class TokenizedDataset:
    examples: list[TokenizedExample] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """The length of each example, including those over `max_tokens`."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of dropped rows, by reason."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The `name`, `rows` and `digest` of each dataset that the examples come from."""

    def require_examples(self) -> None:
        """Raise a ValueError that counts the dropped rows if no example remains."""
        if not self.examples:
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.dropped.items() if count)
            raise ValueError(
                f"No row is left ({reasons or 'the dataset is empty'}). A row needs `answers` and at most "
                "`max_tokens` tokens, and a training row needs an image that is in no evaluation split."
            )


def get_end_token_id(prompt_builder: PromptBuilder) -> int:
    """Return the stop token that the base model expects after an answer: the end of a turn, or else of a line."""
    tokenizer = prompt_builder.tokenizer
    assert tokenizer is not None
    eos_id, newline_id = tokenizer.tokenizer.eos_token_id, tokenizer.encode("a\n")[-1]
    stop_ids = tokenizer.get_stop_token_ids(None)
    preferred_id = eos_id if prompt_builder.chat else newline_id
    return next(token_id for token_id in (preferred_id, eos_id, *stop_ids) if token_id in stop_ids)


def tokenize_example(
    example: TrainingExample, prompt_builder: PromptBuilder, end_token_id: int, target: str, negative_count: int = 0
) -> TokenizedExample:
    """Tokenize the prompt, the references, and the first `negative_count` hard negatives.

    Raises:
        ValueError: If the question alone exceeds the reader's context length.
    """
    prompt = prompt_builder.build(
        example.context, choices=example.choices, passages=example.passages, with_objects=example.shows_objects
    )
    answers = compute_answer_distribution(example.answers, target)
    answers += [(negative, 0.0) for negative in example.negatives[:negative_count]]
    completions = [Completion((*prompt_builder.encode_answer(text), end_token_id), weight) for text, weight in answers]
    return TokenizedExample(prompt.input_ids, tuple(completions), example.kind, example.answers)


def tokenize_examples(
    examples: Iterable[TrainingExample], prompt_builder: PromptBuilder, recipe: Recipe, training: bool = False
) -> TokenizedDataset:
    """Tokenize the examples that have an answer and fit `recipe.max_tokens`. Only `training` adds hard negatives."""
    dataset, end_token_id = TokenizedDataset(), get_end_token_id(prompt_builder)
    negative_count = recipe.hard_negatives if training and recipe.listwise_weight else 0
    for example in examples:
        if not example.answers:
            dataset.dropped["no answer"] += 1
            continue
        try:
            tokenized = tokenize_example(example, prompt_builder, end_token_id, recipe.target, negative_count)
        except ValueError:
            dataset.dropped["too long"] += 1
            continue
        dataset.lengths.append(tokenized.length)
        if tokenized.length > recipe.max_tokens:
            dataset.dropped["too long"] += 1
        else:
            dataset.examples.append(tokenized)
    return dataset
