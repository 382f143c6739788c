"""A GGUF of any size that takes no disk: Llama 70B's layers, with a hole for the weights."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from tools.random_gguf import attention, block, start

WIDTH, HIDDEN, VOCABULARY = 8192, 28672, 512
LAYER = [
    ("attn_norm.weight", (WIDTH,), Q.F32),
    ("attn_q.weight", (WIDTH, WIDTH), Q.Q4_0),
    ("attn_k.weight", (WIDTH, 1024), Q.Q4_0),
    ("attn_v.weight", (WIDTH, 1024), Q.Q4_0),
    ("attn_output.weight", (WIDTH, WIDTH), Q.Q4_0),
    ("ffn_norm.weight", (WIDTH,), Q.F32),
    ("ffn_gate.weight", (WIDTH, HIDDEN), Q.Q4_0),
    ("ffn_up.weight", (WIDTH, HIDDEN), Q.Q4_0),
    ("ffn_down.weight", (HIDDEN, WIDTH), Q.Q4_0),
]


def write_hollow_model(path, layers):
    """Each layer has 459 MiB."""
    writer, total = start("llama", "hollow", layers, VOCABULARY, context=1 << 22), 0
    attention(writer, width=WIDTH, heads=64, kv_heads=8, head=128)
    writer.add_feed_forward_length(HIDDEN)
    tensors = [("token_embd.weight", (WIDTH, VOCABULARY), Q.Q4_0), ("output_norm.weight", (WIDTH,), Q.F32)]
    for name, shape, kind in [
        *tensors,
        *(tensor for layer in range(layers) for tensor in block(layer, LAYER)),
    ]:
        length, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            name, shape[::-1], np.float32, math.prod(shape) // length * size, raw_dtype=kind
        )
        total += math.prod(shape) // length * size
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path
