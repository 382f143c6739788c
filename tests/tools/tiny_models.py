#!/usr/bin/env python3
"""Write a tiny random model of each of many architectures, to compare our kernels with llama.cpp's.

Each NAME.gguf has a twin, damaged/NAME.gguf, in which one tensor has lost one row in 16, as if a
kernel had dropped a lane. A comparison that cannot tell the twins apart is too lax.

    tiny_models.py FOLDER
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import ExpertGatingFuncType
from gguf import GGMLQuantizationType as Q
from tiny_layers import PEAK, VOCABULARY, Tiny


def llama(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=1, head=128)
    m.w.add_feed_forward_length(512)
    m.ends()
    m.uniform("rope_freqs.weight", (64,), 1, 8)
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention()
        m.feed_forward(512)


def mixtral(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=2, head=64)
    m.use_experts(count=8, used=2, hidden=256)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention()
        m.experts()


def qwen2(m: Tiny) -> None:
    m.use_attention(heads=7, kv_heads=1, head=64)
    m.w.add_feed_forward_length(608)
    m.ends(tied=True)
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention(bias=True)
        m.feed_forward(608)


def qwen2_moe(m: Tiny) -> None:
    """Its experts' weights do not sum to one."""
    m.use_attention(heads=3, kv_heads=1, head=96)
    m.use_experts(count=12, used=4, hidden=96)
    m.w.add_expert_shared_feed_forward_length(160)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention(bias=True)
        m.experts(gain=1.5)
        m.gated_shared_expert(160)


def qwen3(m: Tiny) -> None:
    m.use_attention(heads=10, kv_heads=2, head=128)
    m.w.add_feed_forward_length(512)
    m.ends(tied=True)
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention()
        m.head_norms()
        m.feed_forward(512)


def qwen3_moe(m: Tiny) -> None:
    m.use_attention(heads=8, kv_heads=1, head=128)
    m.use_experts(count=20, used=8, hidden=256)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention()
        m.head_norms()
        m.experts(gain=1.5)


def qwen_hybrid_mixer(m: Tiny, index: int, fused_gates: bool = False) -> None:
    m.norms("attn_norm", "post_attention_norm")
    if index % 2:
        m.attention(gated=True)
        m.head_norms()
    else:
        m.delta_net(fused_gates)


def qwen35(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=1, head=256)
    m.use_delta_net(key_heads=3, value_heads=3, head=128)
    m.w.add_feed_forward_length(384)
    m.ends(tied=True)
    for index in m.blocks():
        qwen_hybrid_mixer(m, index)
        m.feed_forward(384)


def qwen35_moe(m: Tiny) -> None:
    m.use_attention(heads=6, kv_heads=1, head=128)
    m.use_delta_net(key_heads=2, value_heads=4, head=64)
    m.use_experts(count=16, used=3, hidden=256)
    m.w.add_expert_shared_feed_forward_length(256)
    m.ends()
    for index in m.blocks():
        qwen_hybrid_mixer(m, index)
        m.experts(fused=True)
        m.gated_shared_expert(256)


def qwen3_next(m: Tiny) -> None:
    """Its value heads share key heads in another order than Qwen3.5's."""
    m.use_attention(heads=8, kv_heads=1, head=256)
    m.use_delta_net(key_heads=2, value_heads=4, head=128)
    m.use_experts(count=24, used=10, hidden=256)
    m.w.add_expert_shared_feed_forward_length(256)
    m.ends()
    for index in m.blocks():
        qwen_hybrid_mixer(m, index, fused_gates=True)
        m.experts(gain=1.5)
        m.gated_shared_expert(256)


def gemma_block(m: Tiny) -> None:
    m.norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    m.attention()
    m.feed_forward(512)


def gemma2(m: Tiny) -> None:
    """The caps are low enough to bite."""
    m.use_attention(heads=4, kv_heads=2, head=256)
    m.w.add_feed_forward_length(512)
    m.w.add_sliding_window(37)
    m.w.add_attn_logit_softcapping(4)
    m.w.add_final_logit_softcapping(2)
    m.ends(tied=True, scale=m.width**0.5)
    for _ in m.blocks():
        gemma_block(m)


def gemma3(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=1, head=256)
    m.w.add_feed_forward_length(512)
    m.w.add_sliding_window(64)
    m.w.add_sliding_window_pattern(2)
    m.ends(tied=True, scale=m.width**0.5)
    for _ in m.blocks():
        gemma_block(m)
        m.head_norms()


def gemma4(m: Tiny) -> None:
    """Two head sizes, embeddings for each layer, experts beside a dense block, and a borrowed KV cache."""
    windowed, per_layer = [True, False, True], 64
    m.use_attention(heads=2, kv_heads=1, head=512)
    m.use_experts(count=8, used=3, hidden=96, dense_hidden=512)
    m.w.add_sliding_window(50)
    m.w.add_sliding_window_pattern(windowed)
    m.w.add_key_length_swa(256)
    m.w.add_rope_dimension_count_swa(256)
    m.w.add_value_length_swa(256)
    m.w.add_shared_kv_layers(1)
    m.w.add_embedding_length_per_layer_input(per_layer)
    m.ends(tied=True, scale=m.width**0.5)
    m.matrix("per_layer_token_embd", per_layer * m.layers, VOCABULARY)
    m.matrix("per_layer_model_proj", m.width, per_layer * m.layers, kind=Q.BF16)
    m.norm("per_layer_proj_norm", per_layer)
    m.uniform("rope_freqs.weight", (256,), 1, 8)
    for index in m.blocks():
        m.head = 256 if windowed[index] else 512
        gemma_block(m)
        m.head_norms(gain=m.head**-0.25)  # nothing else scales its scores
        m.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        m.uniform("ffn_gate_inp.scale", (m.width,), 10, 30)
        m.experts(fused=True)
        m.uniform("ffn_down_exps.scale", (m.expert_count,), 0.5, 1.5)
        m.matrix("inp_gate", m.width, per_layer)
        m.to_residual("proj", per_layer)
        m.norm("post_norm", gain=0.5)
        m.uniform("layer_output_scale.weight", (1,), 0.7, 0.9)


def plain_feed_forward(m: Tiny, hidden: int) -> None:
    m.matrix("ffn_up", m.width, hidden, bias=True)
    m.to_residual("ffn_down", hidden, bias=True)


def phi2(m: Tiny) -> None:
    """Attention and the feed-forward block read one norm, side by side."""
    m.use_attention(heads=4, kv_heads=4, head=80)
    m.w.add_feed_forward_length(640)
    m.w.add_layer_norm_eps(1e-5)
    m.w.add_rope_dimension_count(32)
    m.ends(bias=True)
    for _ in m.blocks():
        m.norm("attn_norm", bias=True)
        m.attention(bias=True, output_bias=True)
        plain_feed_forward(m, 640)


def phi3(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=2, head=96)
    m.w.add_feed_forward_length(416)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention(fused=True)
        m.matrix("ffn_up", m.width, 2 * 416)
        m.to_residual("ffn_down", 416)


def gpt_oss(m: Tiny) -> None:
    m.use_attention(heads=16, kv_heads=2, head=64)
    m.use_experts(count=12, used=4, hidden=160)
    m.w.add_sliding_window(24)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "post_attention_norm")
        m.attention(bias=True, output_bias=True)
        m.uniform("attn_sinks.weight", (m.heads,), 3, 7)
        m.experts(bias=True, gain=1.5, kind=Q.MXFP4)
        m.router_bias("ffn_gate_inp")


def granite_scales(m: Tiny) -> None:
    m.w.add_embedding_scale(12)
    m.w.add_residual_scale(0.7)
    m.w.add_attention_scale(0.1)
    m.w.add_logit_scale(6)
    m.ends(tied=True, scale=12)


def granite_moe(m: Tiny) -> None:
    m.use_attention(heads=4, kv_heads=2, head=64)
    m.use_experts(count=10, used=5, hidden=256)
    granite_scales(m)
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.attention()
        m.experts(gain=1.5)


def granite_hybrid(m: Tiny) -> None:
    """Mamba-2, whose convolution has a bias."""
    attends, inner, state, groups, heads = [False, True, False], 2 * m.width, 64, 2, 8
    channels = inner + 2 * groups * state
    m.use_attention(heads=4, kv_heads=1, head=64, layers=attends)
    m.w.add_feed_forward_length(256)
    m.w.add_ssm_conv_kernel(4)
    m.w.add_ssm_inner_size(inner)
    m.w.add_ssm_state_size(state)
    m.w.add_ssm_group_count(groups)
    m.w.add_ssm_time_step_rank(heads)
    granite_scales(m)
    for index in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.feed_forward(256)
        if attends[index]:
            m.attention()
            continue
        m.matrix("ssm_in", m.width, inner + channels + heads)
        m.matrix("ssm_conv1d", 4, channels, bias=True, kind=Q.F32)
        m.uniform("ssm_dt.bias", (heads,), -2, 0)
        m.uniform("ssm_a", (1, heads), -1, -0.05)
        m.uniform("ssm_d", (1, heads), 0.5, 1.5)
        m.norm("ssm_norm", inner // groups, groups)
        m.to_residual("ssm_out", inner)


def olmo2(m: Tiny) -> None:
    """Norms follow the blocks, and span all the heads."""
    m.use_attention(heads=2, kv_heads=2, head=128)
    m.w.add_feed_forward_length(328)
    m.ends()
    for _ in m.blocks():
        m.norms("post_attention_norm", "post_ffw_norm")
        m.attention()
        m.norm("attn_q_norm", gain=PEAK)
        m.norm("attn_k_norm", gain=PEAK)
        m.feed_forward(328)


def deepseek2(m: Tiny) -> None:
    """Latent attention: a matrix for each head, and values that are a view of the keys."""
    heads, query_rank, latent, rotated, unrotated, value = 4, 96, 128, 64, 64, 72
    m.use_experts(count=12, used=3, hidden=128, dense_hidden=256)
    m.w.add_head_count(heads)
    m.w.add_head_count_kv(1)
    m.w.add_key_length(latent + rotated)
    m.w.add_value_length(latent)
    m.w.add_key_length_mla(unrotated + rotated)
    m.w.add_value_length_mla(value)
    m.w.add_rope_dimension_count(rotated)
    m.w.add_q_lora_rank(query_rank)
    m.w.add_kv_lora_rank(latent)
    m.w.add_leading_dense_block_count(1)
    m.w.add_expert_shared_count(1)
    m.w.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
    m.w.add_expert_weights_norm(True)
    m.w.add_expert_weights_scale(2.5)
    m.ends()
    for index in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.matrix("attn_q_a", m.width, query_rank)
        m.norm("attn_q_a_norm", query_rank)
        m.matrix("attn_q_b", query_rank, heads * (unrotated + rotated), gain=PEAK)
        m.matrix("attn_kv_a_mqa", m.width, latent + rotated, gain=PEAK)
        m.norm("attn_kv_a_norm", latent)
        m.matrix("attn_k_b", unrotated, latent, heads, kind=Q.Q8_0)
        m.matrix("attn_v_b", latent, value, heads, gain=PEAK, kind=Q.Q8_0)
        m.to_residual("attn_output", heads * value)
        if index == 0:
            m.feed_forward(256)
        else:
            m.experts()
            m.router_bias("exp_probs_b")
            m.feed_forward(128, "_shexp")


def lfm2(m: Tiny) -> None:
    """A convolution of three taps, with no activation after it."""
    attends = [False, True]
    m.use_attention(heads=4, kv_heads=2, head=64, layers=attends)
    m.w.add_feed_forward_length(512)
    m.w.add_shortconv_l_cache(3)
    m.ends(tied=True, norm="token_embd_norm")
    for index in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.feed_forward(512)
        if attends[index]:
            m.attention()
            m.head_norms()
        else:
            m.matrix("shortconv.in_proj", m.width, 3 * m.width)
            m.matrix("shortconv.conv", 3, m.width, kind=Q.F32)
            m.to_residual("shortconv.out_proj", m.width)


def bloom(m: Tiny) -> None:
    """ALiBi, whose slopes have a second formula for the heads beyond a power of two."""
    m.use_attention(heads=6, kv_heads=6, head=64)
    m.w.add_feed_forward_length(512)
    m.w.add_layer_norm_eps(1e-5)
    m.ends(tied=True, bias=True)
    m.norm("token_embd_norm", gain=0.4, bias=True)
    for _ in m.blocks():
        m.norm("attn_norm", bias=True)
        m.norm("ffn_norm", bias=True)
        m.attention(bias=True, output_bias=True, fused=True)
        plain_feed_forward(m, 512)


def rwkv6_qwen2(m: Tiny) -> None:
    """llama.cpp multiplies by a reshaped view of `time_mix_w2`, which is quantized here."""
    rank = 32
    m.w.add_head_count(0)
    m.w.add_head_count_kv(0)
    m.w.add_feed_forward_length(256)
    m.w.add_wkv_head_size(64)
    m.w.add_time_mix_extra_dim(rank)
    m.w.add_time_decay_extra_dim(rank)
    m.w.add_token_shift_count(1)
    m.ends()
    for _ in m.blocks():
        m.norms("attn_norm", "ffn_norm")
        m.matrix("time_mix_w1", m.width, 5 * rank)
        m.matrix("time_mix_w2", rank, m.width, 5, gain=0.5, kind=Q.Q8_0)
        m.uniform("time_mix_lerp_x.weight", (m.width, 1, 1), 0, 1)
        m.uniform("time_mix_lerp_fused.weight", (m.width, 1, 1, 5), 0, 1)
        m.uniform("time_mix_decay.weight", (m.width,), -2, 0)
        m.matrix("time_mix_decay_w1", m.width, rank)
        m.matrix("time_mix_decay_w2", rank, m.width)
        for name in ["key", "value", "receptance", "gate", "output"]:
            m.matrix(f"time_mix_{name}", m.width, m.width)
        m.feed_forward(256)


class Recipe(NamedTuple):
    architecture: str
    build: Callable[[Tiny], None]
    width: int
    layers: int
    kinds: list[Q]
    damaged: str  # the tensor that differs in the twin


RECIPES = {
    "llama": Recipe("llama", llama, 256, 2, [Q.Q4_K, Q.Q6_K, Q.Q4_K], "blk.1.attn_v.weight"),
    "mixtral": Recipe(
        "llama", mixtral, 256, 2, [Q.IQ1_S, Q.Q4_K, Q.Q8_0, Q.Q5_K], "blk.0.ffn_up_exps.weight"
    ),
    "low-bits": Recipe(
        "llama", mixtral, 256, 2, [Q.Q2_K, Q.Q3_K, Q.Q4_1, Q.Q5_1, Q.NVFP4], "blk.0.ffn_up_exps.weight"
    ),
    "grids": Recipe(
        "llama",
        mixtral,
        256,
        2,
        [Q.IQ2_XXS, Q.IQ2_XS, Q.IQ2_S, Q.IQ3_XXS, Q.IQ3_S],
        "blk.0.ffn_up_exps.weight",
    ),
    "qwen2": Recipe("qwen2", qwen2, 448, 2, [Q.Q8_0, Q.Q5_0, Q.Q4_0], "blk.0.attn_q.weight"),
    "qwen2moe": Recipe("qwen2moe", qwen2_moe, 288, 2, [Q.Q4_0], "blk.0.ffn_down_exps.weight"),
    "qwen3": Recipe("qwen3", qwen3, 256, 2, [Q.Q6_K, Q.Q5_K], "blk.0.attn_k_norm.weight"),
    "qwen3moe": Recipe("qwen3moe", qwen3_moe, 256, 2, [Q.Q4_K], "blk.0.ffn_gate_inp.weight"),
    "qwen35": Recipe("qwen35", qwen35, 256, 3, [Q.Q8_0], "blk.0.ssm_a"),
    "qwen35moe": Recipe("qwen35moe", qwen35_moe, 256, 2, [Q.Q8_0, Q.Q4_K, Q.Q5_K], "blk.0.ssm_conv1d.weight"),
    "qwen3next": Recipe("qwen3next", qwen3_next, 256, 2, [Q.IQ4_XS], "blk.0.ssm_norm.weight"),
    "gemma2": Recipe("gemma2", gemma2, 256, 2, [Q.IQ4_XS, Q.Q5_K, Q.IQ4_NL], "blk.0.post_ffw_norm.weight"),
    "gemma3": Recipe("gemma3", gemma3, 320, 2, [Q.Q4_0, Q.Q4_0, Q.Q8_0], "blk.0.attn_q_norm.weight"),
    "gemma4": Recipe("gemma4", gemma4, 256, 3, [Q.Q8_0, Q.Q5_0], "blk.0.ffn_gate_up_exps.weight"),
    "phi2": Recipe("phi2", phi2, 320, 2, [Q.Q5_0, Q.Q8_0, Q.F16], "blk.0.ffn_up.weight"),
    "phi3": Recipe("phi3", phi3, 384, 2, [Q.IQ4_NL, Q.Q8_0, Q.IQ4_NL], "blk.0.ffn_up.weight"),
    "gpt-oss": Recipe("gpt-oss", gpt_oss, 288, 2, [Q.Q8_0], "blk.0.attn_sinks.weight"),
    "granitemoe": Recipe("granitemoe", granite_moe, 256, 2, [Q.Q6_K, Q.Q4_K], "blk.0.ffn_gate_exps.weight"),
    "granitehybrid": Recipe(
        "granitehybrid", granite_hybrid, 256, 3, [Q.Q5_K, Q.Q8_0], "blk.0.ssm_conv1d.weight"
    ),
    "olmo2": Recipe("olmo2", olmo2, 256, 3, [Q.F16, Q.BF16, Q.F32, Q.F16], "blk.1.ffn_gate.weight"),
    "deepseek2": Recipe("deepseek2", deepseek2, 256, 2, [Q.Q8_0, Q.IQ4_NL], "blk.0.attn_v_b.weight"),
    "lfm2": Recipe("lfm2", lfm2, 256, 2, [Q.Q4_0, Q.Q6_K, Q.MXFP4], "blk.0.shortconv.conv.weight"),
    "bloom": Recipe("bloom", bloom, 384, 2, [Q.Q8_0, Q.BF16, Q.Q4_0], "blk.1.attn_qkv.weight"),
    "rwkv6qwen2": Recipe("rwkv6qwen2", rwkv6_qwen2, 256, 2, [Q.Q8_0], "blk.0.time_mix_w2.weight"),
}


def build(name: str) -> Tiny:
    recipe = RECIPES[name]
    model = Tiny(name, recipe.architecture, recipe.width, recipe.layers, recipe.kinds)
    recipe.build(model)
    return model


def drop_a_lane(data: np.ndarray) -> None:
    rows = data.reshape(-1, data.shape[-1]) if data.ndim > 1 else data
    rows[2::16] = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "damaged").mkdir(parents=True, exist_ok=True)
    for name, recipe in RECIPES.items():
        build(name).write(folder / f"{name}.gguf")
        twin = build(name)
        drop_a_lane(twin.tensors[recipe.damaged][0])
        twin.write(folder / "damaged" / f"{name}.gguf")


if __name__ == "__main__":
    main()
