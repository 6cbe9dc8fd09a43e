"""A tiny model with random weights for each text architecture that Transformers lists."""

import copy
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

# An architecture takes the first of these heads that it has.
HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForTextEncoding": modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
NAMES = sorted({name for names in HEADS.values() for name in names})
VOCABULARY, MOST_WEIGHTS = 96, 30_000_000

# The fields of a config that take each value, where the config has them.
SMALL = {
    VOCABULARY: """
        vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
        entity_vocab_size encoder_vocab_size unpadded_vocab_size""",
    64: """
        hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        pooler_hidden_size input_embedding_size output_embedding_size lru_width embedding_dim
        attention_hidden_size hidden_size_global""",
    32: """
        intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim
        dff moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        intermediate_size_mlp d_inner expert_ffn_hidden_size dense_intermediate_size q_lora_rank
        kv_lora_rank o_lora_rank entity_emb_size moe_shared_expert_intermediate_size dim_ff""",
    16: """
        head_dim d_kv d_head kv_channels v_head_dim qk_head_dim global_head_dim swa_head_dim swa_v_head_dim
        index_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input dim_head
        linear_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size""",
    8: """
        qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window sliding_window_size attention_chunk_size
        local_attention index_topk""",
    4: """
        num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads num_hidden_layers n_layer
        n_layers num_layers""",
    # Every token takes every expert, so that rounding cannot change the choice.
    2: """
        num_key_value_heads swa_num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts o_groups
        encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth""",
    1: "n_group topk_group first_k_dense_replace pad_token_id",
}
SIZES = {field: value for value, fields in SMALL.items() for field in fields.split()}
ALSO_WHERE_NONE = "num_key_value_heads", "head_dim", "num_experts_per_tok", "pad_token_id"

MAMBA = {"mamba_n_heads": 8}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 2, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 2},
    "esm": {"vocab_size": VOCABULARY},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "visual_embed": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 96},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mistral4": {"head_dim": 16},
    "perceiver": {"d_latents": 64, "num_latents": 16, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}
"""What the table above does not give an architecture."""


def _shrunk(config, special):
    """The arguments for a small config of this kind."""
    given = config.to_dict()
    arguments = {name: size for name, size in SIZES.items() if isinstance(given.get(name), int)}
    arguments |= {name: SIZES[name] for name in ALSO_WHERE_NONE if name in given}
    arguments |= {
        name: 2 for name, value in given.items() if name.endswith("token_id") and value and name not in SIZES
    }
    if "kv_lora_rank" in arguments:  # latent attention
        arguments |= {
            name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in given
        }
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in given.items():
        if isinstance(value, list) and len(value) == layers and not name.endswith("token_id"):
            kinds = [x for index, x in enumerate(value) if x not in value[:index]]
            arguments[name] = (kinds * 4)[:4]
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            inner_special = SPECIAL.get(inner.model_type, {})
            arguments[name] = type(inner)(**_shrunk(inner, inner_special))
    return arguments | special


def tiny_config(name, **special):
    kind = transformers.CONFIG_MAPPING[name]
    return kind(**_shrunk(kind(), SPECIAL.get(name, {}) | special))


def build(name, config, implementation):
    """With the same weights whatever the implementation."""
    loader = getattr(transformers, next((head for head in HEADS if name in HEADS[head]), "AutoModel"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.device("meta"):
            weights = loader.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        assert weights < MOST_WEIGHTS, f"{weights} weights"
    torch.manual_seed(0)
    model = loader.from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    for weight in model.parameters():  # so that attention is neither flat nor without effect
        if weight.dim() > 1:
            weight.normal_(0, weight.size(-1) ** -0.5)
    return model
