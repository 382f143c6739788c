#!/usr/bin/env python3
"""Write tiny random image projectors, for the tiny models that are 256 wide.

    tiny_projector.py FOLDER

Gemma 3's kind gives every image as many tokens, and with Qwen2-VL's they grow with the image.
Phi-4's grows too, up to a limit in its file that mtmd has no way to lower.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from random_gguf import finish

SIDE, PATCH, WIDTH, HIDDEN, MODEL_WIDTH = 64, 4, 64, 96, 256


def write(path: Path, kind: str, own_matrices: dict[str, tuple[int, ...]], own_norms: list[str]) -> None:
    w, rng = gguf.GGUFWriter(None, "clip"), np.random.default_rng(0)
    w.add_clip_has_vision_encoder(True)
    w.add_clip_projector_type(kind)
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
    if kind == "phi4":
        w.add_vision_min_pixels(PATCH**2)
        w.add_vision_max_pixels((64 * PATCH) ** 2)
    matrices = {
        "v.patch_embd": (WIDTH, 3, PATCH, PATCH),
        **{f"v.blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")},
        "v.blk.0.ffn_up": (HIDDEN, WIDTH),
        "v.blk.0.ffn_down": (WIDTH, HIDDEN),
        **own_matrices,
    }
    for name, shape in matrices.items():
        w.add_tensor(
            name if name.endswith((".1", ".bias")) else f"{name}.weight",
            rng.normal(0, 0.15, shape).astype(np.float32),
        )
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", *own_norms):
        w.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    finish(w, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    gemma: dict[str, tuple[int, ...]] = {
        "v.position_embd": ((SIDE // PATCH) ** 2, WIDTH),
        "mm.input_projection": (WIDTH, MODEL_WIDTH),
    }
    write(folder / "projector.gguf", "gemma3", gemma, ["mm.soft_emb_norm"])
    qwen: dict[str, tuple[int, ...]] = {
        "v.patch_embd.weight.1": (WIDTH, 3, PATCH, PATCH),
        **{f"v.blk.0.attn_{name}.bias": (WIDTH,) for name in "qkv"},
        "mm.0": (4 * WIDTH, 4 * WIDTH),
        "mm.0.bias": (4 * WIDTH,),
        "mm.2": (MODEL_WIDTH, 4 * WIDTH),
        "mm.2.bias": (MODEL_WIDTH,),
    }
    write(folder / "growing-projector.gguf", "qwen2vl_merger", qwen, [])
    phi: dict[str, tuple[int, ...]] = {
        "v.position_embd": ((SIDE // PATCH) ** 2, WIDTH),
        "mm.0": (WIDTH, WIDTH),
        "mm.0.bias": (WIDTH,),
        "mm.2": (MODEL_WIDTH, WIDTH),
        "mm.2.bias": (MODEL_WIDTH,),
    }
    write(folder / "uncapped-projector.gguf", "phi4", phi, [])


if __name__ == "__main__":
    main()
