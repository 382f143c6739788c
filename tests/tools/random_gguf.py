"""What the generators of random models share: metadata, a vocabulary, and weights in each format."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

Tensor = tuple[str, tuple[int, ...], Q]  # name, shape with the row length first, type
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Where a block has its f16 scale, and the deviation of a random block's weights when that is 1.
SCALES = {
    Q.Q4_0: (0, 4.6),
    Q.Q4_1: (0, 4.6),
    Q.Q5_0: (0, 9.2),
    Q.Q5_1: (0, 9.2),
    Q.Q8_0: (0, 74),
    Q.Q2_K: (80, 9.8),
    Q.Q3_K: (108, 43),
    Q.Q4_K: (0, 21 * 7.5),
    Q.Q5_K: (0, 21 * 15.5),
    Q.Q6_K: (208, 1400),
    Q.IQ1_S: (0, 7.3),
    Q.IQ2_XXS: (0, 54),
    Q.IQ2_XS: (0, 56),
    Q.IQ2_S: (0, 56),
    Q.IQ3_XXS: (0, 143),
    Q.IQ3_S: (0, 141),
    Q.IQ4_NL: (0, 67),
    Q.IQ4_XS: (0, 1240),
}


def start(
    architecture: str, name: str, layers: int, vocabulary: int, context: int = 32768
) -> gguf.GGUFWriter:
    w = gguf.GGUFWriter(None, architecture)
    w.add_name(name)
    w.add_block_count(layers)
    w.add_context_length(context)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_rope_freq_base(1e6)
    byte_vocabulary(w, vocabulary)
    return w


def finish(w: gguf.GGUFWriter, path: Path) -> None:
    w.write_header_to_file(path)
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


def block(index: int, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return ((f"blk.{index}.{name}", shape, kind) for name, shape, kind in tensors)


def attention(w: gguf.GGUFWriter, width: int, heads: int, kv_heads: int, head: int) -> None:
    w.add_embedding_length(width)
    w.add_head_count(heads)
    w.add_head_count_kv(kv_heads)
    w.add_key_length(head)
    w.add_value_length(head)


def experts(w: gguf.GGUFWriter, count: int, used: int, hidden: int) -> None:
    w.add_expert_count(count)
    w.add_expert_used_count(used)
    w.add_feed_forward_length(hidden)
    w.add_expert_feed_forward_length(hidden)


def delta_net(w: gguf.GGUFWriter, key_heads: int, value_heads: int, head: int, interval: int) -> None:
    """Gated-delta-net layers, with attention in every `interval`th."""
    w.add_rope_dimension_count(64)
    if w.arch != "qwen3next":
        w.add_rope_dimension_sections([11, 11, 10, 0])
    w.add_ssm_conv_kernel(4)
    w.add_ssm_state_size(head)
    w.add_ssm_group_count(key_heads)
    w.add_ssm_time_step_rank(value_heads)
    w.add_ssm_inner_size(value_heads * head)
    w.add_uint32(f"{w.arch}.full_attention_interval", interval)


def byte_vocabulary(w: gguf.GGUFWriter, size: int) -> None:
    """One token per byte, the ChatML markers, and printable filler up to `size`."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in visible] + [chr(256 + i) for i in range(256 - len(visible))]
    tokens += ["<|im_start|>", "<|im_end|>", "th"]
    tokens += [f"\u0120w{i}" for i in range(size - len(tokens))]
    types = [gguf.TokenType.NORMAL] * size
    types[256] = types[257] = gguf.TokenType.CONTROL
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("qwen2")
    w.add_token_list(tokens)
    w.add_token_types(types)
    w.add_token_merges(["t h"])
    w.add_bos_token_id(256)
    w.add_eos_token_id(257)
    w.add_add_bos_token(False)
    w.add_chat_template(CHATML)


def weights(rng: np.random.Generator, shape: tuple[int, ...], kind: Q, spread: float) -> np.ndarray:
    """Random weights as a file stores them, with mean zero and a deviation near `spread`."""
    if kind in (Q.F32, Q.F16, Q.BF16):
        return gguf.quantize((rng.standard_normal(shape[::-1]) * spread).astype(np.float32), kind)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    assert shape[0] % length == 0, f"rows of {shape[0]} are not whole blocks of {kind.name}"
    count = int(np.prod(shape)) // length
    blocks = np.frombuffer(bytearray(rng.bytes(count * size)), np.uint8).reshape(count, size)

    def store(offset: int, values: np.ndarray) -> None:
        halves = np.tile(values.astype(np.float16), count // len(values) + 1)[:count]
        blocks[:, offset : offset + 2].view(np.float16)[:, 0] = halves

    if kind == Q.MXFP4:
        blocks[:, 0] = 127 + round(np.log2(spread / 4.6)) + blocks[:, 0] % 2
        return blocks.reshape(*shape[:0:-1], -1)
    if kind == Q.NVFP4:
        blocks[:, :4] = np.maximum(1, 8 * (7 + np.log2(spread / 2.9)) + blocks[:, :4] % 8 - 4)
        return blocks.reshape(*shape[:0:-1], -1)
    offset, deviation = SCALES[kind]
    # A prime count, so that the scales do not repeat from row to row.
    scales = spread / deviation * rng.uniform(0.6, 1.4, 1021)
    if kind in (Q.Q4_K, Q.Q5_K):
        store(2, scales * (7.5 if kind == Q.Q4_K else 15.5))
        blocks[:, 8:12] = blocks[:, 4:8]  # each minimum equals its scale, which centres the block
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    elif kind == Q.Q2_K:
        store(82, scales * 1.5)
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    elif kind in (Q.Q4_1, Q.Q5_1):
        store(2, scales * (-7.5 if kind == Q.Q4_1 else -15.5))
    elif kind == Q.Q8_0:
        np.putmask(blocks[:, 2:], blocks[:, 2:] == 128, 0)  # quantizers never emit -128
    else:
        scales *= rng.choice([-1, 1], len(scales))
    store(offset, scales)
    return blocks.reshape(*shape[:0:-1], -1)
