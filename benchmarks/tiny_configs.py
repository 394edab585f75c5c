"""Tiny configs of transformers' model types: a default config with every size cut down and all randomness off."""

import copy
import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

VOCABULARY = 131
FIRST_WORD, FIRST_SPECIAL = 10, 96
"""Ordinary tokens lie between these. Special tokens that are not below them move above them."""
WIDTH, HEADS = 32, 4
IMAGE, PATCH = 32, 8
MEL_BINS, FRAMES = 16, 32


def _each(size: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), size)


# Configs derive some of these from others, so the sizes agree: a head is WIDTH / HEADS wide, and an MLP 2 × WIDTH.
SIZES = {
    **_each(
        VOCABULARY,
        """vocab_size_per_layer_input unpadded_vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size
        entity_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    ),
    **_each(128, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    **_each(
        2 * WIDTH,
        """intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff d_inner dff mlp_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size dim_ff attention_hidden_size mamba_d_ssm dim_feedforward
        prefix_dense_intermediate_size""",
    ),
    **_each(
        WIDTH,
        """hidden_size d_model n_embd embed_dim emb_dim dim hidden_dim embedding_size embedding_dim out_hidden_size
        projection_dim projector_hidden_size encoder_hidden_size decoder_hidden_size encoder_hidden_dim
        text_hidden_size output_hidden_size pooler_output_size pooler_hidden_size word_embed_proj_dim lru_width
        fusion_hidden_size classifier_proj_size output_channels input_embedding_size output_embedding_size
        vision_output_dim projector_input_dim projector_output_dim image_text_hidden_size reassemble_hidden_size
        auxiliary_channels aspp_out_channels entity_emb_size hidden_size_global ple_embed_dim adapter_out_dim
        projection_hidden_dim projection_size cross_attention_hidden_size mm_hidden_size output_dim
        projection_intermediate_size
        downsample_hidden_size latent_channels base_channels encoder_in_channels decoder_in_channels shape_embed_dim
        pronunciation_embed_dim""",
    ),
    **_each(IMAGE, "image_size"),
    **_each(FRAMES // 2, "max_source_positions"),
    **_each(MEL_BINS, "num_mel_bins input_feat_per_channel feature_projection_input_dim"),
    **_each(
        16,
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
        qk_head_dim mamba_d_head mamba_head_dim index_head_dim indexer_head_dim num_conv_pos_embeddings
        subsampling_conv_channels num_position_embeddings""",
    ),
    **_each(
        WIDTH // HEADS,
        """head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim d_kv d_head dim_head kv_channels swa_head_dim
        global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim query_pre_attn_scalar
        resampler_head_dim""",
    ),
    **_each(PATCH, "patch_size"),
    **_each(
        8,
        """state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size hidden_size_per_layer_input hc_lowrank
        laurel_rank sliding_window sliding_window_size attention_chunk_size attention_window local_attention
        num_queries index_topk""",
    ),
    **_each(
        HEADS,
        """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads index_n_heads indexer_n_heads resampler_n_heads encoder_num_attention_heads
        decoder_num_attention_heads num_encoder_attention_heads num_decoder_attention_heads""",
    ),
    **_each(
        4,
        """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim time_step_rank
        mamba_dt_rank num_query_tokens mm_tokens_per_image resampler_n_latents num_conv_pos_embedding_groups""",
    ),
    **_each(
        2,
        """num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads n_groups encoder_layers
        decoder_layers num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers
        hc_sinkhorn_iters""",
    ),
    **_each(1, "n_group topk_group first_k_dense_replace resampler_depth"),
    **_each(0, "num_kv_shared_layers num_denoising"),
}
"""The most that each setting may be."""
UNSET_BY_DEFAULT = {"num_experts_per_tok", "n_routed_experts"}

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "layers")
_KEY_HEADS = ("num_key_value_heads", "swa_num_key_value_heads", "num_kv_heads", "encoder_num_key_value_heads")
_TAPS = ("_out_indices", "backbone_out_indices")
"""The layers of a backbone whose outputs are used."""
_STAGE_WIDTHS = ("hidden_sizes", "embed_dim", "embed_dims", "neck_hidden_sizes")
_RANDOMNESS = re.compile("dropout|pdrop|layerdrop|drop_(path|connect|rate)|jitter|noise|spec_augment|mask_time_prob")
_TOKEN = re.compile(r"(token_(id|index)|patch_id)$")

_RESNET = {"model_type": "resnet", "out_indices": [2, 3, 4]}
ARGUMENTS: dict[str, dict[str, Any]] = {
    # Their default backbone needs timm.
    **{
        name: {"backbone_config": _RESNET}
        for name in ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")
    },
    "bamba": {"attn_layer_indices": [1]},
}
"""What a type's config is built with, before it is cut down."""

_MROPE = {"rope_parameters.mrope_section": [2, 1, 1]}
_ONE_TILE = {"image_grid_pinpoints": [[IMAGE, IMAGE]]}
_SWIN = {"image_size": 64, "window_size": 2}
_HGNET = {
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 32],
    "stage_mid_channels": [8, 8, 8, 8],
    "stage_out_channels": [8, 16, 32, 64],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [2, 2, 2, 2],
}
OVERRIDES: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "audio-spectrogram-transformer": {"max_length": FRAMES, "frequency_stride": 4, "time_stride": 4},
    "bit": {"num_groups": 2},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "cohere2_vision": {"alignment_intermediate_size": 2 * WIDTH},
    "cvt": {"depth": [1, 2, 3], "drop_path_rate": [0.0] * 3},
    "donut-swin": _SWIN,
    "dots1": {"n_shared_experts": 1},
    "encoder-decoder": {"decoder.is_decoder": True, "decoder.add_cross_attention": True},
    "ernie4_5_vl_moe_text": {"rope_parameters.mrope_section": [1, 1, 2]},
    "falcon_h1": {"mamba_d_head": 16},
    "glm4v_moe_text": {"rope_parameters.mrope_section": [1, 1, 0]},
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "granite_speech5_encoder": {"num_mel_bins": MEL_BINS // 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": _HGNET,
    "instructblip": {"image_token_index": VOCABULARY - 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "levit": {"image_size": 64, "patch_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "mamba2": {"head_dim": 16},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "mobilevitv2": {"width_multiplier": 0.125, "image_size": 64},
    "moonshine": {"num_key_value_heads": HEADS, "encoder_num_key_value_heads": HEADS},
    "nemotron": {"num_key_value_heads": HEADS},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": (2, 5), "hash_seed": 0},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "voxtral": {"audio_token_id": VOCABULARY - 1},
    "xmod": {"default_language": "en_XX"},
    "zoedepth": {"bottleneck_features": WIDTH},
    **{name: {"head_dim": WIDTH // HEADS} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
"""What is set afterwards, by the type of a config or of a sub-config. A dotted name reaches inside a setting."""


def tiny_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **copy.deepcopy(ARGUMENTS.get(model_type, {})))
    _shrink(config, tokens={})
    return config


def _shrink(config: PreTrainedConfig, tokens: dict[int, int]) -> None:
    """`tokens` maps the large ids of special tokens to their new ones, which all sub-configs share."""
    settings = vars(config)
    before = dict(settings)
    _keep_few_layers(settings)
    for name, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            _shrink(value, tokens)
        elif _RANDOMNESS.search(name) and isinstance(value, float | bool):
            settings[name] = type(value)(0)
        elif _TOKEN.search(name):
            settings[name] = _small_token(value, tokens)
        elif name in SIZES and type(value) is int:
            settings[name] = min(value, SIZES[name])
        elif name in _KEY_HEADS and type(value) is int:
            grouped = value != before.get("num_attention_heads")
            settings[name] = min(value, HEADS // 2 if grouped else HEADS)
        elif isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
            settings[name] = _small_list(name, list(value))
    if "depths" in settings and type(settings.get("embed_dim")) is int:  # Each stage doubles it.
        settings["embed_dim"] = 8
        if "hidden_size" in settings:
            settings["hidden_size"] = 8 << (len(settings["depths"]) - 1)
    if "vocab_size" in settings:
        settings["vocab_size"] = VOCABULARY
    if "vocab_size" in settings or config.is_encoder_decoder:
        _fill(settings, "pad_token_id", 0)
    if config.is_encoder_decoder:
        _fill(settings, "decoder_start_token_id", 1)
    for name in UNSET_BY_DEFAULT & settings.keys():
        _fill(settings, name, SIZES[name])
    for path, value in OVERRIDES.get(config.model_type, {}).items():
        *parents, name = path.split(".")
        owner = config
        for parent in parents:
            owner = getattr(owner, parent)
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, copy.deepcopy(value))


def _fill(settings: dict[str, Any], name: str, value: int) -> None:
    if settings.get(name) is None:
        settings[name] = value


def _keep_few_layers(settings: dict[str, Any]) -> None:
    """Keeps a layer of each kind that the lists with an entry for each layer tell apart, and two at least."""
    names = [name for name in _DEPTHS if type(settings.get(name)) is int]
    if not names or "depths" in settings:
        return
    depth = settings[names[0]]
    lists = {name: value for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth}
    kinds = [tuple(x[layer] for x in lists.values() if isinstance(x[layer], str)) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    taps = next((len(settings[name]) for name in _TAPS if isinstance(settings.get(name), list | tuple)), 0)
    if len(kept) < max(2, taps):
        kept = list(range(min(depth, max(2, taps))))
    settings.update({name: [value[layer] for layer in kept] for name, value in lists.items()})
    settings.update(dict.fromkeys(names, len(kept)))
    if taps and "backbone_out_indices" in settings:
        settings["backbone_out_indices"] = list(range(len(kept)))[-taps:]
    elif taps:
        settings["stage_names"] = settings["stage_names"][: len(kept) + 1]
        settings["_out_indices"] = list(range(len(kept) + 1))[-taps:]
        settings["_out_features"] = settings["stage_names"][-taps:]


def _small_token(token: Any, tokens: dict[int, int]) -> Any:
    if isinstance(token, list):
        return [_small_token(each, tokens) for each in token]
    if type(token) is int and token >= FIRST_WORD:
        return tokens.setdefault(token, FIRST_SPECIAL + len(tokens))
    return token


def _small_list(name: str, values: list[int]) -> list[int]:
    if name in _STAGE_WIDTHS:
        return [min(value, 8 << stage, 2 * WIDTH) for stage, value in enumerate(values)]
    if name in ("depths", "depth"):
        return [min(value, 2 if stage == 0 else 1) for stage, value in enumerate(values)]
    if name in ("num_heads", "num_attention_heads"):
        return [2] * len(values)
    if name == "conv_dim":
        return [16] * len(values)
    if name in ("deepstack_visual_indexes", "global_attn_indexes", "fullatt_block_indexes"):
        return [1]
    return [min(value, SIZES.get(name, value)) for value in values]
