#!/usr/bin/env python3
"""Write a tiny random image projector of Gemma 3's kind, for the tiny models that are 256 wide.

tiny_projector.py FILE.gguf
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from random_gguf import finish

SIDE, PATCH, WIDTH, HIDDEN, MODEL_WIDTH = 64, 4, 64, 96, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    w, rng = gguf.GGUFWriter(None, "clip"), np.random.default_rng(0)
    w.add_clip_has_vision_encoder(True)
    w.add_clip_projector_type("gemma3")
    w.add_vision_image_size(SIDE)
    w.add_vision_patch_size(PATCH)
    w.add_vision_embedding_length(WIDTH)
    w.add_vision_feed_forward_length(HIDDEN)
    w.add_vision_projection_dim(MODEL_WIDTH)
    w.add_vision_block_count(1)
    w.add_vision_head_count(2)
    w.add_vision_attention_layernorm_eps(1e-6)
    w.add_vision_image_mean([0.5] * 3)
    w.add_vision_image_std([0.5] * 3)
    matrices = {
        "v.patch_embd": (WIDTH, 3, PATCH, PATCH),
        "v.position_embd": ((SIDE // PATCH) ** 2, WIDTH),
        **{f"v.blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")},
        "v.blk.0.ffn_up": (HIDDEN, WIDTH),
        "v.blk.0.ffn_down": (WIDTH, HIDDEN),
        "mm.input_projection": (WIDTH, MODEL_WIDTH),
    }
    for name, shape in matrices.items():
        w.add_tensor(f"{name}.weight", rng.normal(0, 0.15, shape).astype(np.float32))
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"):
        w.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    finish(w, parser.parse_args().output)


if __name__ == "__main__":
    main()
