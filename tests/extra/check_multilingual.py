"""XLM-RoBERTa's tokenizer and layers, against the numbers of sentence-transformers. It downloads 1 GB."""

import json
import math

import numpy as np
import pytest

from daemon import ROOT, Daemon

FIXTURES = ROOT / "engine/worker/tests/fixtures"


def test_embeddings_agree_with_the_reference():
    cases = json.loads((FIXTURES / "multilingual-minilm-reference.json").read_text())["texts"]
    with Daemon("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "--replicas", "1") as daemon:
        answer = daemon.http.post("/v1/embeddings", json={"input": [case["text"] for case in cases]}).json()
    cosines = [
        np.dot(item["embedding"], case["embedding"]) for item, case in zip(answer["data"], cases, strict=True)
    ]
    print("lowest cosine", min(cosines))
    assert min(cosines) >= 0.999
    assert answer["usage"]["prompt_tokens"] == sum(len(case["tokens"]) for case in cases)


def test_scores_agree_with_the_reference():
    with Daemon("cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", "--replicas", "1") as daemon:
        for case in json.loads((FIXTURES / "mmarco-reference.json").read_text())["queries"]:
            documents = case["documents"]
            answer = daemon.http.post(
                "/v1/rerank", json={"query": case["query"], "documents": documents}
            ).json()
            assert answer["usage"]["total_tokens"] == sum(len(document["tokens"]) for document in documents)
            for result in answer["results"]:
                score, expected = result["relevance_score"], documents[result["index"]]["logit"]
                print(math.log(score / (1 - score)), expected)
                assert math.log(score / (1 - score)) == pytest.approx(expected, abs=0.25)
