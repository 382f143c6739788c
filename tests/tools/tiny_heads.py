#!/usr/bin/env python3
"""Write tiny random models with multi-token prediction heads: Qwen3.5's NextN, and Gemma 4's assistant.

Their layers add little to the residual stream, so a head that passes the embedding on is often right.

    tiny_heads.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Q
from tiny_layers import Tiny
from tiny_models import gemma_block, qwen_hybrid_mixer

WIDTH = 256
WINDOWED = [True, False]


def quieten(m: Tiny, *names: str) -> None:
    for name, (data, _) in m.tensors.items():
        if name.split(".")[-2] in names:
            data *= 0.05


def embedding_first(m: Tiny, rows: int) -> np.ndarray:
    """Takes an embedding and a hidden state, and gives the first with a little of the second."""
    return np.hstack([np.eye(rows, WIDTH), m.rng.normal(0, 0.1 * WIDTH**-0.5, (rows, WIDTH))])


def qwen35() -> Tiny:
    m = Tiny("nextn", "qwen35", WIDTH, 4, [Q.F32])
    m.w.add_uint32("qwen35.nextn_predict_layers", 1)
    m.use_attention(heads=4, kv_heads=1, head=256)
    m.use_delta_net(key_heads=2, value_heads=2, head=128)
    m.w.add_feed_forward_length(384)
    m.ends()
    for index in m.blocks():
        qwen_hybrid_mixer(m, index)
        m.feed_forward(384)
    m.floats("blk.3.nextn.eh_proj.weight", embedding_first(m, WIDTH))
    for name in ("enorm", "hnorm"):
        m.floats(f"blk.3.nextn.{name}.weight", np.ones(WIDTH))
    quieten(m, "attn_output", "ssm_out", "ffn_down")
    return m


def gemma(architecture: str, width: int) -> Tiny:
    m = Tiny(architecture, architecture, width, len(WINDOWED), [Q.F32])
    m.use_attention(heads=2, kv_heads=1, head=128)
    m.w.add_feed_forward_length(512)
    m.w.add_sliding_window(50)
    m.w.add_sliding_window_pattern(WINDOWED)
    m.w.add_key_length_swa(128)
    m.w.add_value_length_swa(128)
    m.w.add_embedding_length_per_layer_input(0)
    m.ends(tied=True, scale=width**0.5)
    m.uniform("rope_freqs.weight", (64,), 1, 8)
    for _ in m.blocks():
        gemma_block(m)
        m.head_norms(gain=m.head**-0.25)
        m.floats("layer_output_scale.weight", np.ones(1))
    quieten(m, "post_attention_norm", "post_ffw_norm")
    return m


def assistant_of(target: Tiny) -> Tiny:
    """It is narrower, and attends to the target's keys and values."""
    m = gemma("gemma4-assistant", WIDTH - 32)
    m.w.add_uint32("gemma4-assistant.nextn_predict_layers", len(WINDOWED))
    m.w.add_embedding_length_out(WIDTH)
    m.tensors = {
        name: kept
        for name, kept in m.tensors.items()
        if not {"k", "v"} & set(name.replace(".", "_").split("_"))
    }
    m.floats("token_embd.weight", target.tensors["token_embd.weight"][0][:, : m.width])
    m.floats("nextn.pre_projection.weight", embedding_first(m, m.width))
    m.matrix("nextn.post_projection", m.width, WIDTH)
    return m


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    target = gemma("gemma4", WIDTH)
    for name, model in {"qwen35": qwen35(), "gemma4": target, "assistant": assistant_of(target)}.items():
        model.write(folder / f"{name}.gguf")


if __name__ == "__main__":
    main()
