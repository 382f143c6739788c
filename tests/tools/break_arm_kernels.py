"""Copy an aarch64 program, with one multiplying instruction made unsigned wherever it stands: a control."""

import argparse
from array import array
from pathlib import Path

# Without their three registers.
OPCODES = {"sdot": 0x4E809400, "smmla": 0x4E80A400}
OPCODE_BITS = 0xFFE0FC00
UNSIGNED = 1 << 29


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instruction", choices=OPCODES)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    opcode, words = OPCODES[args.instruction], array("I", args.source.read_bytes())
    broken = array("I", (word | UNSIGNED if word & OPCODE_BITS == opcode else word for word in words))
    args.target.write_bytes(broken.tobytes())
    args.target.chmod(0o755)


if __name__ == "__main__":
    main()
