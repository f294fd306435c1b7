"""The judge's language model, when it runs on this machine."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kbvqa_hf.endpoint import RETRY_TOKEN_LIMITS
from kbvqa_hf.utils.reasoning import mask_reasoning

if TYPE_CHECKING:
    from transformers import TextGenerationPipeline


class LocalModel:
    """A Hub id or directory. It loads on the first prompt, so a run whose ratings are all cached needs no model."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        """Part of the judge's cache keys. A directory that was trained again is another model."""
        directory = Path(self.name)
        if not directory.is_dir():
            return f"LocalModel({self.name!r})"
        modified_time = max((path.stat().st_mtime_ns for path in directory.glob("*.safetensors")), default=0)
        return f"LocalModel({str(directory.resolve())!r}, saved={modified_time})"

    def generate_reply(self, prompt: str, *, max_tokens: int, temperature: float, seed: int) -> str:
        """Return the reply without reasoning. If reasoning uses up `max_tokens`, try once with a higher limit."""
        import torch

        tokenizer = self._pipeline.tokenizer
        text = f"{prompt}\n"
        if tokenizer.chat_template:  # Rendered here, to see whether the template opens the reasoning.
            messages = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        opening_tag = "<think>" if text.rstrip().endswith("<think>") else ""
        for limit in (max_tokens, RETRY_TOKEN_LIMITS[-1]):
            with torch.random.fork_rng():  # The caller may be training, with a seed of its own.
                torch.manual_seed(seed)
                [output] = self._pipeline(
                    text,
                    add_special_tokens=not tokenizer.chat_template,
                    return_full_text=False,
                    max_new_tokens=limit,
                    do_sample=True,
                    temperature=temperature,
                )
            reply = opening_tag + output["generated_text"]
            if mask_reasoning(reply).strip() or not reply.strip():
                break
        return mask_reasoning(reply)

    @cached_property
    def _pipeline(self) -> "TextGenerationPipeline":
        from transformers import pipeline

        from kbvqa_hf.utils.devices import resolve_device, resolve_dtype

        device = resolve_device()
        return pipeline(
            "text-generation",
            model=self.name,
            device=device,
            dtype=resolve_dtype(device),
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True, "use_kernels": False},
        )
