"""Builds a model from one of transformers' Auto registries at tiny size, with random weights.

Only sizes and token ids change, by the names of the config's fields. Dropout, norms and the rest keep their defaults.
"""

import dataclasses
import re

import transformers

import catalogue_batches as batches

TASKS = {
    "causal-lm": ("AutoModelForCausalLM", batches.draw_next_tokens),
    "masked-lm": ("AutoModelForMaskedLM", batches.draw_masked_tokens),
    "seq2seq": ("AutoModelForSeq2SeqLM", batches.draw_translations),
    "text-class": ("AutoModelForSequenceClassification", batches.draw_text_classes),
    "token-class": ("AutoModelForTokenClassification", batches.draw_token_classes),
    "image-class": ("AutoModelForImageClassification", batches.draw_image_classes),
    "segmentation": ("AutoModelForSemanticSegmentation", batches.draw_pixel_classes),
    "detection": ("AutoModelForObjectDetection", batches.draw_boxes),
    "video-class": ("AutoModelForVideoClassification", batches.draw_video_classes),
    "contrastive": ("AutoModelForZeroShotImageClassification", batches.draw_captioned_images),
    "audio-class": ("AutoModelForAudioClassification", batches.draw_speech_classes),
    "ctc": ("AutoModelForCTC", batches.draw_transcribed_speech),
    "speech-seq2seq": ("AutoModelForSpeechSeq2Seq", batches.draw_transcribed_speech),
}
"""Each task's registry, and the function that draws a batch for a model from it."""

WIDTH, HEADS, LAYERS = 32, 2, 2
LAYER_COUNT = r"(num|n)_(hidden_|encoder_|decoder_|(en|de)coder_hidden_)?layers?|(en|de)coder_layers"
SIZES = {
    r"(\w+_)?vocab_size(?<!type_vocab_size)": batches.VOCABULARY,
    r"pad_token_id|pad_index": batches.PAD,
    r"bos_token_id|decoder_start_token_id": batches.FIRST_TOKEN,
    r"eos_token_id|sep_token_id": batches.LAST_TOKEN,
    LAYER_COUNT: LAYERS,
    r"mamba_n_heads|mamba_num_heads": 2 * HEADS,
    r"(\w+_)?(num_(\w+_)?heads|n_heads?|attention_heads)": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?(head_dim|head_size|d_head|d_kv|kv_channels)": WIDTH // HEADS,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|dff|dim_feedforward)": 2 * WIDTH,
    r"(\w+_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_(size|dim)|projection_(dim|size))": WIDTH,
    r"dim|emb_dim|lru_width|(\w+_)?proj_(size|dim)|(\w+_)?conv_channels|auxiliary_channels": WIDTH,
    r"(\w+_)?(lora_rank|d_state|state_size|chunk_size|block_size)|patch_size|attention_window": 8,
    r"sliding_window": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(\w+_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?max_position_embeddings|n_positions|max_seq_len|context_length": 128,
    r"max_length": batches.FRAMES,
    r"image_size": batches.PIXELS,
    r"num_frames|num_conv_pos_embedding_groups": 4,
    r"num_queries|num_detection_tokens|num_denoising|num_conv_pos_embeddings": 8,
    r"num_mel_bins|input_feat_per_channel|feature_projection_input_dim": batches.BANDS,
    r"max_source_positions": batches.FRAMES // 2,
}
"""The value for each whole-number field whose name matches. The first match counts."""


def shrink_field(name, value, layers):
    """Return the tiny value of a field in a config that had that many layers, or `value` if it is not a size."""
    if isinstance(value, transformers.TimmBackboneConfig):
        # This only names a full-size ResNet, so it has no sizes to change.
        return shrink_config(transformers.ResNetConfig(out_indices=value.out_indices))
    if isinstance(value, transformers.PreTrainedConfig):
        return shrink_config(value)
    if isinstance(value, list | tuple) and value:
        return shrink_list(name, value, layers)
    if type(value) is int or (value is None and name in ("pad_token_id", "vocab_size", "head_dim")):
        return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return value


def shrink_list(name, values, layers):
    """Shrink a field that has an entry for each stage or each layer."""
    if name == "eos_token_id":
        return batches.LAST_TOKEN
    if name in ("depths", "block_sizes"):
        return [1] * len(values)
    if name == "conv_dim":
        return [WIDTH // 2] * len(values)
    if name in ("conv_stride", "conv_kernel"):
        return [values[0], *(2 if stage < 3 else 1 for stage in range(1, len(values)))]
    if name == "decoder_in_channels":
        return [WIDTH] * len(values)
    if name in ("hidden_sizes", "encoder_in_channels"):
        return [value // 4 for value in values]
    if len(values) == layers:
        # A hybrid keeps two kinds of layer.
        return [values[0], next((value for value in values if value != values[0]), values[0])]
    return values


def shrink_config(config, **settings):
    """Return a config of the same class and choices, with tiny sizes."""
    given = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config) if field.init}
    layers = next((value for name, value in given.items() if re.fullmatch(LAYER_COUNT, name)), None)
    tiny = {name: shrink_field(name, value, layers) for name, value in given.items()}
    changed = {name: value for name, value in tiny.items() if value is not given[name] and value != given[name]}
    if hasattr(config, "out_indices") and layers is None:
        changed["out_indices"] = config.out_indices  # These say which stages a backbone returns.
    if config.is_encoder_decoder:
        changed["decoder_start_token_id"] = batches.FIRST_TOKEN
    return type(config)(**changed | settings)


def build(entry):
    registry = getattr(transformers, TASKS[entry.task][0])
    default = transformers.AutoConfig.for_model(entry.name)
    return registry.from_config(shrink_config(default, num_labels=batches.CLASSES, **entry.settings))


def draw_batch(entry, model):
    return TASKS[entry.task][1](model)


def compute_loss(model, batch):
    return model(**batch).loss
