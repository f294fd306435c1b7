"""The fastest peer: transformers' own pipeline on the captioner alone, tuned as far as its options go."""

import io

import torch
import transformers
from PIL import Image

ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
MAX_ANSWER_TOKENS = 8


class StockPipeline:
    """One tile, half precision where the hardware has it, and a few greedy tokens. Imports nothing of kbvqa-hf."""

    def __init__(self, model_id, max_tokens=MAX_ANSWER_TOKENS):
        has_bfloat16 = torch.accelerator.is_available() or torch.cpu.get_capabilities().get("avx512_bf16")
        processor = transformers.AutoProcessor.from_pretrained(model_id, padding_side="left", **ONE_TILE)
        dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self.pipeline = transformers.pipeline("image-text-to-text", model_id, processor=processor, dtype=dtype)
        self.max_tokens = max_tokens

    def __call__(self, rows):
        chats = []
        for row in rows:
            image = {"type": "image", "image": Image.open(io.BytesIO(row["image"])).convert("RGB")}
            text = {"type": "text", "text": f"{row['question']}\nAnswer briefly."}
            chats.append([{"role": "user", "content": [image, text]}])
        replies = self.pipeline(
            text=chats, batch_size=len(rows), max_new_tokens=self.max_tokens, return_full_text=False
        )
        return [reply[0]["generated_text"].strip().rstrip(".") for reply in replies]
