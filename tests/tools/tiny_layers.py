"""The parts that tiny models are built from, with weights that make a wrong operator show in the logits.

Layers outweigh the embeddings, attention is peaked, and no norm weight, bias or sink is constant.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import random_gguf
from gguf import GGMLQuantizationType as Q

VOCABULARY = 523  # not a multiple of any tile
EMBEDDING_SPREAD = 0.4
# Queries and keys each get this gain, so scores have a deviation of its square.
PEAK = 1.4
# Routers read only these entries of the residual stream, and no layer writes them. Rounding then cannot
# change the choice of experts, and a test can bound the error of every token.
ROUTED = slice(120, 136)


class Tiny:
    """A model being built. Matrices take the given types in turn."""

    def __init__(self, name: str, architecture: str, width: int, layers: int, kinds: Sequence[Q]) -> None:
        # Not `name`: llama.cpp demands certain tokens of a model that is named after Phi-3.
        self.w = random_gguf.start(architecture, "tiny model", layers, VOCABULARY)
        self.w.add_embedding_length(width)
        self.width, self.layers = width, layers
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.kinds = itertools.cycle(kinds)
        self.tensors: dict[str, tuple[np.ndarray, Q]] = {}
        self.prefix = ""
        self.routed = False

    def write(self, path: Path) -> None:
        for name, (data, kind) in self.tensors.items():
            self.w.add_tensor(name, data, raw_dtype=kind)
        random_gguf.finish(self.w, path)

    def blocks(self) -> Iterator[int]:
        """Tensors that are added during this loop belong to its layer."""
        for index in range(self.layers):
            self.prefix = f"blk.{index}."
            yield index
        self.prefix = ""

    def floats(self, name: str, values: np.ndarray) -> np.ndarray:
        stored = values.astype(np.float32)
        self.tensors[self.prefix + name] = (stored, Q.F32)
        return stored

    def uniform(self, name: str, shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
        return self.floats(name, self.rng.uniform(low, high, shape[::-1]))

    def norm(self, name: str, *shape: int, gain: float = 1, bias: bool = False) -> None:
        self.uniform(f"{name}.weight", shape or (self.width,), 0.5 * gain, 1.5 * gain)
        if bias:
            self.uniform(f"{name}.bias", shape or (self.width,), -0.3, 0.3)

    def norms(self, *names: str) -> None:
        for name in names:
            self.norm(name)

    def matrix(
        self, name: str, *shape: int, gain: float = 1, bias: bool = False, kind: Q | None = None
    ) -> np.ndarray:
        kind = next(self.kinds) if kind is None else kind
        data = random_gguf.weights(self.rng, shape, kind, gain * shape[0] ** -0.5)
        self.tensors[f"{self.prefix}{name}.weight"] = (data, kind)
        if bias:
            self.uniform(f"{name}.bias", shape[1:], -0.3, 0.3)
        return data

    def to_residual(
        self, name: str, columns: int, *experts: int, bias: bool = False, kind: Q | None = None
    ) -> None:
        data = self.matrix(name, columns, self.width, *experts, bias=bias, kind=kind)
        if self.routed:
            data[..., ROUTED, :] = 0
            if bias:
                self.tensors[f"{self.prefix}{name}.bias"][0][..., ROUTED] = 0

    def ends(
        self, tied: bool = False, scale: float = 1, bias: bool = False, norm: str = "output_norm"
    ) -> None:
        """The embeddings, which the architecture multiplies by `scale`, and the output head."""
        self.matrix("token_embd", self.width, VOCABULARY, gain=EMBEDDING_SPREAD * self.width**0.5 / scale)
        self.norm(norm, bias=bias)
        if not tied:
            kind = Q.Q8_0 if self.width % 256 else Q.Q6_K  # as llama.cpp's mixes choose
            self.matrix("output", self.width, VOCABULARY, bias=bias, kind=kind)

    def use_attention(self, heads: int, kv_heads: int, head: int, layers: Sequence[bool] = ()) -> None:
        """`layers` says which layers attend, in a model whose others are recurrent."""
        self.heads, self.kv_heads, self.head = heads, kv_heads, head
        self.w.add_head_count(heads)
        self.w.add_head_count_kv([kv_heads * attends for attends in layers] or kv_heads)
        self.w.add_key_length(head)
        self.w.add_value_length(head)

    def attention(
        self, bias: bool = False, output_bias: bool = False, fused: bool = False, gated: bool = False
    ) -> None:
        queries, keys = self.heads * self.head, self.kv_heads * self.head
        if fused:
            self.matrix("attn_qkv", self.width, queries + 2 * keys, gain=PEAK, bias=bias)
        else:
            self.matrix("attn_q", self.width, queries * (2 if gated else 1), gain=PEAK, bias=bias)
            self.matrix("attn_k", self.width, keys, gain=PEAK, bias=bias)
            self.matrix("attn_v", self.width, keys, gain=PEAK, bias=bias)
        self.to_residual("attn_output", queries, bias=output_bias)

    def head_norms(self, gain: float = PEAK) -> None:
        self.norm("attn_q_norm", self.head, gain=gain)
        self.norm("attn_k_norm", self.head, gain=gain)

    def feed_forward(self, hidden: int, suffix: str = "") -> None:
        self.matrix(f"ffn_gate{suffix}", self.width, hidden)
        self.matrix(f"ffn_up{suffix}", self.width, hidden)
        self.to_residual(f"ffn_down{suffix}", hidden)

    def use_experts(self, count: int, used: int, hidden: int, dense_hidden: int | None = None) -> None:
        self.routed, self.expert_count, self.expert_hidden = True, count, hidden
        self.w.add_expert_count(count)
        self.w.add_expert_used_count(used)
        self.w.add_expert_feed_forward_length(hidden)
        self.w.add_feed_forward_length(dense_hidden or hidden)

    def experts(
        self, fused: bool = False, bias: bool = False, gain: float = 1, kind: Q | None = None
    ) -> None:
        count, hidden = self.expert_count, self.expert_hidden
        router = self.floats("ffn_gate_inp.weight", np.zeros((count, self.width)))
        router[:, ROUTED] = self.rng.normal(0, 0.5, router[:, ROUTED].shape)
        # Real files give the gate and the up projection one type.
        kind = next(self.kinds) if kind is None else kind
        for name, rows in {"gate_up": 2 * hidden}.items() if fused else [("gate", hidden), ("up", hidden)]:
            self.matrix(f"ffn_{name}_exps", self.width, rows, count, gain=gain, bias=bias, kind=kind)
        self.to_residual("ffn_down_exps", hidden, count, bias=bias, kind=kind if bias else None)

    def router_bias(self, name: str) -> None:
        """Shuts out every third expert. A graded bias would let rounding reorder the others."""
        self.floats(f"{name}.bias", np.where(np.arange(self.expert_count) % 3 == 0, -30, 0.5))

    def gated_shared_expert(self, hidden: int) -> None:
        self.matrix("ffn_gate_inp_shexp", self.width, kind=Q.F32)
        self.feed_forward(hidden, "_shexp")

    def use_delta_net(self, key_heads: int, value_heads: int, head: int) -> None:
        """Every second layer attends."""
        self.delta_shape = key_heads, value_heads, head
        random_gguf.delta_net(self.w, key_heads, value_heads, head, interval=2)

    def delta_net(self, fused_gates: bool = False) -> None:
        key_heads, value_heads, head = self.delta_shape
        channels = (2 * key_heads + value_heads) * head
        self.matrix("attn_qkv", self.width, channels)
        self.matrix("attn_gate", self.width, value_heads * head)
        self.matrix("ssm_conv1d", 4, channels, kind=Q.F32)
        self.uniform("ssm_dt.bias", (value_heads,), -1, 1)
        # From heads that forget within a few tokens to heads that remember the whole prompt.
        self.floats("ssm_a", -np.geomspace(0.005, 0.5, value_heads))
        for name in ["ba"] if fused_gates else ["beta", "alpha"]:
            self.matrix(f"ssm_{name}", self.width, value_heads * (2 if fused_gates else 1))
        self.norm("ssm_norm", head)
        self.to_residual("ssm_out", value_heads * head)
