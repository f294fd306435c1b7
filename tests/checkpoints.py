"""Tiny checkpoints, and the log-probabilities by which tests compare readers."""

import torch
import transformers
from peft import LoraConfig, get_peft_model

from kbvqa_hf import KBVQAProcessor, pipeline
from kbvqa_hf.modeling.loading import resize_embeddings
from kbvqa_hf.processing.markers import MARKERS
from tests import tiny_models

ROW = {
    "question": "Which animal is this?",
    "photo_hash": "0",
    "caption": "A dog.",
    "candidates": [{"answer": answer, "logprob": -2.0} for answer in ("dog", "red cat", "green")],
}
CALIBRATION = {"weighed": (9.0, 0.0, 0.0, 0.0, 0.0)}


def load_pipeline(model, factory=pipeline, **kwargs):
    return factory("kb-vqa", model=model, **{"dtype": "float32", **kwargs})


def compute_logprobs(vqa):
    (best,) = vqa(ROW, effort="high", return_evidence=True)
    return {candidate["answer"]: candidate["reader_logprob"] for candidate in best["evidence"]["candidates"]}


def create_adapter(base_id, appends_markers=False, seed=0, **settings):
    """Return a peft model with random LoRA weights and marker embeddings, and its processor."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base_id)
    processor = KBVQAProcessor(transformers.AutoTokenizer.from_pretrained(base_id), builtin_examples=False, **settings)
    if appends_markers:
        processor.tokenizer.add_tokens(list(MARKERS), special_tokens=True)
    marker_ids = processor.add_markers()
    resize_embeddings(model, len(processor.tokenizer))
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, trainable_token_indices=marker_ids)
    model = get_peft_model(model, config)
    next(weight for name, weight in model.named_parameters() if "trainable_tokens_delta" in name).data.normal_()
    return model, processor


def save_adapter(directory, base_id, **kwargs):
    """Save an adapter with peft, and return a pipeline around the model in memory."""
    model, processor = create_adapter(base_id, **kwargs)
    model.save_pretrained(directory, save_embedding_layers=False)
    processor.save_pretrained(directory)
    return load_pipeline(model, processor=processor)


def save_base_model(directory, **kwargs):
    return tiny_models.save(directory, *tiny_models.create_reader(**kwargs))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
