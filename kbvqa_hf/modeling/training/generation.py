"""Generating the reader's own answers, for the metrics of `KBVQATrainer`."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import nn

from kbvqa_hf.modeling.training.encoding import TokenizedExample, get_end_token_id
from kbvqa_hf.processing.prompts import PromptBuilder


def generate_answers(
    model: nn.Module, examples: Sequence[TokenizedExample], prompt_builder: PromptBuilder
) -> list[str]:
    """Return the greedy answer to each example's prompt."""
    tokenizer = prompt_builder.tokenizer
    assert tokenizer is not None
    stop_ids, pad_id = (
        tokenizer.get_stop_token_ids(model.generation_config.eos_token_id),
        get_end_token_id(prompt_builder),
    )
    prompts = [torch.tensor(example.prompt_ids, device=model.device) for example in examples]
    input_ids = nn.utils.rnn.pad_sequence(prompts, True, pad_id, "left")
    sequences = model.generate(
        input_ids=input_ids,
        attention_mask=nn.utils.rnn.pad_sequence(list(map(torch.ones_like, prompts)), True, 0, "left"),
        max_new_tokens=prompt_builder.settings.max_answer_tokens,
        eos_token_id=stop_ids,
        pad_token_id=pad_id,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
    )
    answers = []
    for token_ids in sequences[:, input_ids.shape[1] :].tolist():
        text = tokenizer.decode(list(takewhile(lambda token_id: token_id not in stop_ids, token_ids)))
        answers.append(text.partition("\n")[0].strip().removesuffix("."))
    return answers
