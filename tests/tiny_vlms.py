"""Tiny random vision-language models with their real processors. Each chat template has its family's structure."""

from functools import partial

import torch
import transformers

from tests.tiny_models import (
    SIZES,
    create_byte_fallback_tokenizer,
    create_tokenizer,
    create_word_tokenizer,
    text_config,
)

VISION_SIZES = {**SIZES, "num_hidden_layers": 1, "initializer_range": 0.2}
PATCHES = {**VISION_SIZES, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
# The window is shorter than the image, so that a cache has to drop tokens.
SLIDING_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


def create_template(image, start="<|im_start|>user\n", end="<|im_end|>\n<|im_start|>assistant\n"):
    """Return a chat template for one user turn."""
    content = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}"
    return f"{{{{ {start!r} }}}}{content.replace('IMAGE', repr(image))}{{{{ {end!r} }}}}"


def create_model(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # At their initial value of 0, these hide the image.
        if name.endswith(("mm_input_projection_weight", "query_tokens", "_gate")):
            torch.nn.init.normal_(parameter)
    model.get_output_embeddings().weight.data[config.image_token_id] = 0  # A reply never holds the placeholder.
    return model


def create_qwen(model_type):
    tokens = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokens |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer = create_tokenizer(extra_special_tokens={f"{name}_token": token for name, token in tokens.items()})
    template = create_template("<|vision_start|><|image_pad|><|vision_end|>")
    text_settings = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    processor_classes = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    if model_type == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "window_size": 32}
        processor_classes = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    elif model_type == "qwen3_vl":
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    else:
        tokenizer.add_tokens(["<think>", "</think>"])
        template += "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
        vision |= {"num_position_embeddings": 16}
        text_settings["rope_parameters"]["partial_rotary_factor"] = 1.0
        text_settings |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
        text_settings |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    processor_class, video_processor_class = processor_classes
    size = {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}
    image_processor = transformers.Qwen2VLImageProcessor(size=size, patch_size=8)
    model = create_model(
        model_type,
        text_config=text_config(f"{model_type}_text", len(tokenizer), **text_settings),
        vision_config=vision | {"patch_size": 8, "initializer_range": 0.2},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    )
    return model, processor_class(image_processor, tokenizer, video_processor_class(), chat_template=template)


def create_gemma_tokenizer():
    names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    tokens = {f"{name}_token": f"<{name}>" for name in names}
    tokenizer = create_byte_fallback_tokenizer(add_prefix_space=False, pad_token="<unk>", extra_special_tokens=tokens)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    return tokenizer


create_gemma_template = partial(
    create_template, start="<s><start_of_turn>user\n", end="<end_of_turn>\n<start_of_turn>model\n"
)


def create_gemma3():
    tokenizer, image_processor = create_gemma_tokenizer(), transformers.Gemma3ImageProcessor(size=SQUARE)
    model = create_model(
        "gemma3",
        text_config=text_config("gemma3_text", len(tokenizer), **SLIDING_WINDOW),
        vision_config=transformers.SiglipVisionConfig(**PATCHES),
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )
    return model, transformers.Gemma3Processor(image_processor, tokenizer, create_gemma_template("<boi>"), 16)


def create_gemma4(shares_kv):
    """The small models have per-layer embeddings and shared KV layers. The large ones see an image bidirectionally."""
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        tokenizer := create_gemma_tokenizer(),
        transformers.Gemma4VideoProcessor(),
        chat_template=create_gemma_template("<image>"),
    )
    settings = SLIDING_WINDOW | {"global_head_dim": 16, "vocab_size_per_layer_input": len(tokenizer)}
    if shares_kv:
        settings |= {"num_hidden_layers": 4, "layer_types": SLIDING_WINDOW["layer_types"] * 2}
        settings |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
    else:
        settings |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
    vision = {"num_key_value_heads": 4, "head_dim": 8, "patch_size": 4, "position_embedding_size": 300}
    model = create_model(
        "gemma4",
        text_config=text_config("gemma4_text", len(tokenizer), **settings),
        vision_config=VISION_SIZES | vision | {"pooling_kernel_size": 2},
        tie_word_embeddings=False,
        **{f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in ("image", "video", "audio")},
    )
    return model, processor


def create_internvl():
    tokens = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    tokenizer = create_tokenizer(extra_special_tokens={f"{name}_token": token for name, token in tokens.items()})
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=SQUARE, max_patches=2),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=create_template("<IMG_CONTEXT>\n"),
    )
    text = text_config("qwen2", len(tokenizer))
    settings = {"image_token_id": processor.image_token_id, "image_seq_length": 4, "tie_word_embeddings": False}
    return create_model("internvl", text_config=text, vision_config=PATCHES, **settings), processor


def create_llava():
    """Its tokenizer joins the space after the image to the question's first word."""
    tokenizer = create_byte_fallback_tokenizer(pad_token="<unk>", extra_special_tokens={"image_token": "<image>"})
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    template = create_template("<image> ", "USER: ", " ASSISTANT:")
    processor = transformers.LlavaProcessor(
        image_processor, tokenizer, 8, "default", chat_template=template, num_additional_image_tokens=1
    )
    model = create_model(
        "llava",
        text_config=text_config("llama", len(tokenizer)),
        vision_config=transformers.CLIPVisionConfig(**PATCHES),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return model, processor


def create_llava_onevision():
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>", "video_token": "<video>"})
    grid = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=SQUARE, **grid),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=create_template("<image>\n", "<|im_start|>user "),
    )
    model = create_model(
        "llava_onevision",
        text_config=text_config("qwen2", len(tokenizer)),
        vision_config=transformers.SiglipVisionConfig(**PATCHES),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        **grid,
    )
    return model, processor


def create_lfm2_vl():
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>"})
    tokenizer.add_tokens(["<|image_start|>", "<|image_end|>"], special_tokens=True)
    image_processor = transformers.Lfm2VlImageProcessor(
        do_image_splitting=False, min_image_tokens=4, max_image_tokens=16, encoder_patch_size=8, tile_size=32
    )
    model = create_model(
        "lfm2_vl",
        text_config=text_config("lfm2", len(tokenizer), layer_types=["conv", "full_attention"]),
        vision_config=transformers.Siglip2VisionConfig(**VISION_SIZES, patch_size=8, num_patches=16),
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=32,
        tie_word_embeddings=False,
    )
    return model, transformers.Lfm2VlProcessor(image_processor, tokenizer, create_template("<image>"))


def create_smolvlm2():
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>"})
    tokenizer.add_tokens(["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"], special_tokens=True)
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        tokenizer,
        transformers.SmolVLMVideoProcessor(),
        image_seq_len=4,
        chat_template=create_template("<image>", "<|im_start|>User:", "<end_of_utterance>\nAssistant:"),
    )
    settings = {"image_token_id": tokenizer.image_token_id, "pad_token_id": 0, "scale_factor": 2}
    text = text_config("llama", len(tokenizer))
    return create_model("smolvlm", text_config=text, vision_config=PATCHES, **settings), processor


def create_mllama():
    """Llama 3.2 Vision, which sees the image through cross-attention."""
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<|image|>"})
    image_processor = transformers.MllamaImageProcessor(size=SQUARE)
    vision = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    model = create_model(
        "mllama",
        text_config=text_config("mllama_text_model", len(tokenizer), cross_attention_layers=[1]),
        vision_config=PATCHES | vision | {"attention_heads": 4},
        image_token_index=tokenizer.image_token_id,
    )
    return model, transformers.MllamaProcessor(image_processor, tokenizer, create_template("<|image|>"))


def create_paligemma():
    image_processor = transformers.SiglipImageProcessor(size=SQUARE)
    image_processor.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(image_processor, create_gemma_tokenizer())
    model = create_model(
        "paligemma",
        text_config=text_config("gemma", len(processor.tokenizer)),
        vision_config=transformers.SiglipVisionConfig(**PATCHES, vision_use_head=False),
        image_token_index=processor.image_token_id,
        projection_dim=32,
        tie_word_embeddings=False,
    )
    return model, processor


def create_florence2():
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>"})
    image_processor = transformers.CLIPImageProcessor(size=SQUARE, do_center_crop=False)
    image_processor.image_seq_length = 17
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    text = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    text |= {"d_model": 32, "init_std": 0.3, "vocab_size": len(tokenizer), "max_position_embeddings": 512}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
    vision = {"depths": [1], "patch_size": [8], "patch_stride": [8], "patch_padding": [0], "patch_prenorm": [False]}
    vision |= {"embed_dim": [32], "num_heads": [4], "num_groups": [4], "window_size": 4, "projection_dim": 32}
    model = create_model(
        "florence2",
        text_config=transformers.BartConfig(**text),
        vision_config=vision | {"initializer_range": 0.2},
        image_token_id=tokenizer.image_token_id,
    )
    model.generation_config.forced_bos_token_id = 1
    return model, transformers.Florence2Processor(image_processor, tokenizer)


def create_qformer_model(model_type, language_model_type):
    """Return BLIP-2 or InstructBLIP."""
    image_processor, qformer_tokenizer = transformers.BlipImageProcessor(size=SQUARE), create_word_tokenizer()
    if model_type == "instructblip":
        tokenizer = create_byte_fallback_tokenizer(pad_token="<unk>")
        processor = transformers.InstructBlipProcessor(image_processor, tokenizer, qformer_tokenizer, 4)
    else:
        processor = transformers.Blip2Processor(image_processor, tokenizer := create_tokenizer(), 4)
    settings = {
        "llama": {},
        "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
        "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 3.0},
    }[language_model_type]
    model = create_model(
        model_type,
        text_config=text_config(language_model_type, len(tokenizer), **settings),
        vision_config=PATCHES,
        qformer_config=VISION_SIZES | {"vocab_size": len(qformer_tokenizer), "max_position_embeddings": 64},
        num_query_tokens=4,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return model, processor


FACTORIES = {
    "qwen2_5_vl": partial(create_qwen, "qwen2_5_vl"),
    "qwen3_vl": partial(create_qwen, "qwen3_vl"),
    "qwen3_5": partial(create_qwen, "qwen3_5"),
    "gemma3": create_gemma3,
    "gemma4_small": partial(create_gemma4, shares_kv=True),
    "gemma4_large": partial(create_gemma4, shares_kv=False),
    "internvl": create_internvl,
    "llava": create_llava,
    "llava_onevision": create_llava_onevision,
    "lfm2_vl": create_lfm2_vl,
    "smolvlm2": create_smolvlm2,
    "mllama": create_mllama,
    "paligemma": create_paligemma,
    "florence2": create_florence2,
    "blip2_opt": partial(create_qformer_model, "blip-2", "opt"),
    "blip2_t5": partial(create_qformer_model, "blip-2", "t5"),
    "instructblip": partial(create_qformer_model, "instructblip", "llama"),
    "instructblip_t5": partial(create_qformer_model, "instructblip", "t5"),
}
"""Each returns a model and its processor."""
