#!/usr/bin/env python3
"""Write a random LoRA adapter for every matrix in the layers of a GGUF, its experts' too.

tiny_adapter.py MODEL ADAPTER
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from random_gguf import finish

RANK = 8


def write(model: Path, adapter: Path) -> None:
    base, rng = gguf.GGUFReader(model), np.random.default_rng(0)
    w = gguf.GGUFWriter(None, base.fields["general.architecture"].contents())
    w.add_type("adapter")
    w.add_string("adapter.type", "lora")
    w.add_float32("adapter.lora.alpha", RANK)
    for tensor in base.tensors:
        if tensor.name.startswith("blk.") and gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
            columns, rows, *experts = map(int, tensor.shape)
            for end, shape, spread in [("a", (RANK, columns), columns**-0.5), ("b", (rows, RANK), 0.1)]:
                values = rng.normal(0, spread, (*experts, *shape))
                w.add_tensor(f"{tensor.name}.lora_{end}", values.astype(np.float16))
    finish(w, adapter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("adapter", type=Path)
    write(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
