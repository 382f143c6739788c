"""Writes what sentence-transformers gives for embedding models and cross-encoders.

    encoder_reference.py engine/worker/tests/fixtures

Run it by hand, with sentence-transformers installed. The tests need only its output.
"""

import importlib
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_RANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
PLACES = 5

# Over 200 tokens, and under the 256 at which sentence-transformers cuts this model's input.
LONG_TEXT = (
    "The ferry left the harbour at a quarter past six, before the fog had lifted from the breakwater. "
    "On the lower deck two mechanics argued about a gearbox that had been rattling since Tuesday, "
    "while the cook counted eggs and found that there were eleven fewer than the invoice claimed. "
    "A geologist, travelling alone with four crates of basalt samples, asked whether the crossing "
    "would be rough. The captain said that it depended on the tide, which would turn at noon, and on "
    "a depression that was drifting eastward more slowly than the forecast had promised. By nine the "
    "islands were in sight: low, treeless and speckled with sheep. Passengers gathered at the rail to "
    "photograph a lighthouse that had been automated in 1987 and repainted only once since. When the "
    "ramp finally came down, a tractor was already waiting to collect the mail, three drums of diesel, "
    "a second-hand piano and the new schoolteacher, who had been seasick for the whole journey and "
    "swore that she would not leave the island again until somebody built a bridge."
)
TEXTS = [
    "A man is playing a guitar on the street.",
    "Someone performs music outdoors.",
    "Le garçon naïf a mangé une crème brûlée à Zürich, près de l'Ångström Café.",
    "WARNING: THE NASA Server In McLean Is DOWN",
    "東京は日本の首都です。北京是中国的首都。",
    'Wait... what?! (It\'s $3.50 — "about" 12% off; see a/b, #7 & co.) 🦀',
    "fn main() {\n\tlet totalCount = items.iter().map(|x| x.len()).sum::<usize>();\n}",
    LONG_TEXT,
]
SEARCHES = {
    "How many people live in Lisbon?": [
        "Lisbon is known for its trams, tiled facades and custard tarts.",
        "About 545,000 people live in the city of Lisbon, and nearly three million in the area around it.",
        "Porto has a population of roughly 230,000.",
        "Many people who live in Lisbon commute by ferry.",
        "Knead the dough for ten minutes and leave it to rise.",
    ],
    "why does bread dough rise": [
        "Bread has been baked for thousands of years.",
        "The sun rises in the east because the Earth turns eastward.",
        "Let the dough rise in a warm place until it has doubled.",
        "Yeast ferments sugars into carbon dioxide, which the gluten traps, so the dough swells.",
        "Why does bread go stale?",
    ],
    "What is NUMA in a server?": [
        "With non-uniform memory access (NUMA), each CPU socket reaches its own memory faster than others'.",
        "Numa Pompilius was the second king of Rome.",
        "A server is a computer that answers requests from other computers.",
        "Run numactl --hardware to list the NUMA nodes of a Linux server.",
        "The café's crème brûlée costs €6.",
    ],
}


def library(name: str) -> Any:
    """Imported by name, so that this file type-checks where the library is not installed."""
    return importlib.import_module(name)


def method(model: str, output: str) -> str:
    packages = ["sentence-transformers", "transformers", "torch"]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{model} in F32, by tests/tools/encoder_reference.py with {versions}. {output}"


def embeddings(name: str, texts: list[str]) -> dict[str, object]:
    model = library("sentence_transformers").SentenceTransformer(name, device="cpu")
    cases = []
    for text in texts:
        tokens = model.tokenizer(text)["input_ids"]
        assert len(tokens) <= model.max_seq_length, "the reference would cut this text"
        vector = model.encode(text, normalize_embeddings=True).tolist()
        cases.append({"text": text, "tokens": tokens, "embedding": [round(x, PLACES) for x in vector]})
    return {"method": method(name, "The embeddings have unit length."), "texts": cases}


def rankings(name: str) -> dict[str, object]:
    model = library("sentence_transformers").CrossEncoder(name, device="cpu")
    unchanged = library("torch").nn.Identity()

    def scored(query: str, text: str) -> dict[str, object]:
        [logit] = model.predict([(query, text)], activation_fn=unchanged).tolist()
        tokens = model.tokenizer(query, text)["input_ids"]
        return {"text": text, "tokens": tokens, "logit": round(logit, PLACES)}

    cases = [
        {"query": query, "documents": [scored(query, text) for text in texts]}
        for query, texts in SEARCHES.items()
    ]
    output = "The tokens are those of the pair; in BERT, all after the first [SEP] have token type 1."
    return {"method": method(name, output), "queries": cases}


def render(value: object, indent: str = "") -> str:
    """Indented JSON, but with each list of numbers on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {render(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + render(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def main() -> None:
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    for name, reference in [
        ("minilm", embeddings(EMBEDDER, TEXTS)),
        ("ms-marco", rankings(RANKER)),
        (
            "multilingual-minilm",
            embeddings(MULTILINGUAL_EMBEDDER, [*TEXTS[2:6], "사과와 수건", "नमस्ते दुनिया"]),
        ),
        ("mmarco", rankings(MULTILINGUAL_RANKER)),
    ]:
        Path(sys.argv[1], f"{name}-reference.json").write_text(render(reference) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
