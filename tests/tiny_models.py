"""Tiny random models of the real classes, and their tokenizers. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for part in m['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = """Each photo is described in words. Answer its question in a word or two, from what you know.
Photo: Objects: Question: Answer: Options: What Which country animal colour this the dog cat red green blue person"""


def create_tokenizer(**kwargs):
    """Return a byte-level BPE tokenizer, like SmolLM2's and Qwen's."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special_tokens = ["<pad>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT,
        **kwargs,
    )


def create_byte_fallback_tokenizer(**kwargs):
    """Return a SentencePiece tokenizer like Llama 2's, which adds a BOS token and a leading space."""
    words = sorted({f"▁{word}" for word in CORPUS.split() if word.isalpha()})
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*sorted(set("".join(words))), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, **kwargs)


def create_word_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "picture", "of", "what", "is", "red", "cat", "kite"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def text_config(model_type, vocabulary_size, **overrides):
    settings = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, **overrides}
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(model_type, vocab_size=vocabulary_size, **token_ids, **settings)


def create_reader(model_type="llama", seed=0, tokenizer=None, **overrides):
    tokenizer = create_tokenizer() if tokenizer is None else tokenizer
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(text_config(model_type, len(tokenizer), **overrides))
    return model.eval(), tokenizer


def create_scripted_reader(*script, rival=None):
    """Return a reader that generates the tokens of `script` for any prompt. `rival` is a more probable first token."""
    tokenizer = create_tokenizer()
    tokenizer.add_tokens([text for text in (*script, rival) if text and len(tokenizer.encode(text)) > 1])
    model = transformers.AutoModelForCausalLM.from_config(text_config("llama", len(tokenizer))).requires_grad_(False)
    for layer in model.model.layers:  # So that the next token depends on the last one alone.
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embeddings, head = model.get_input_embeddings().weight.zero_(), model.get_output_embeddings().weight.zero_()
    embeddings[:, 0] = 1
    for step, text in enumerate(script):
        (token,) = tokenizer.encode(text)
        head[token, step] = 4
        embeddings[token] = torch.eye(embeddings.shape[1])[step + 1]
    if rival:
        head[tokenizer.encode(rival), 0] = 4.2
    return model.eval(), tokenizer


def create_captioner():
    """Return an Idefics3 model, which is SmolVLM's class, and its processor."""
    size = {"longest_edge": 64}
    image_processor = transformers.Idefics3ImageProcessor(size=size, max_image_size=size)
    processor = transformers.Idefics3Processor(
        image_processor, create_tokenizer(), image_seq_len=16, chat_template=CHAT
    )
    config = transformers.Idefics3Config(
        text_config=text_config("llama", len(processor.tokenizer)),
        vision_config={**SIZES, "image_size": 64, "patch_size": 8, "initializer_range": 0.2},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=2,
        initializer_range=0.2,
    )
    torch.manual_seed(1)
    return transformers.Idefics3ForConditionalGeneration(config).eval(), processor


def create_blip(class_name):
    """Return a BLIP model with the nine text layers and 25 patches that GradCAM's default settings require."""
    tokenizer = create_word_tokenizer()
    sizes = {**SIZES, "initializer_range": 0.3}
    token_ids = {"bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3, "pad_token_id": 0}
    layer_count = 9 if "Retrieval" in class_name else 1
    config = transformers.BlipConfig(
        text_config=sizes | token_ids | {"vocab_size": len(tokenizer), "num_hidden_layers": layer_count},
        vision_config=sizes | {"image_size": 40, "patch_size": 8},
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    image_processor = transformers.BlipImageProcessor(size={"height": 40, "width": 40})
    return getattr(transformers, class_name)(config).eval(), transformers.BlipProcessor(image_processor, tokenizer)


def create_detector():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=16,
        decoder_ffn_dim=16, num_queries=4, id2label={0: "kite", 1: "cat", 2: "vase"},
    )  # fmt: skip
    torch.manual_seed(0)
    image_processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    return transformers.DetrForObjectDetection(config).eval(), image_processor


def save(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return str(directory)
