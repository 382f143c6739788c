//! Our import of the test model against the file that llama.cpp's converter makes of it.

use crate::support::*;
use numaserve_llama::{Context, Model, Token};
use serde_json::Value;

fn reference() -> Value {
    serde_json::from_str(include_str!("../fixtures/smollm2-135m-reference.json")).unwrap()
}

#[test]
fn the_tokens_are_the_reference_files() {
    let (model, reference) = (Model::load_vocabulary(&pulled(SMALL)).unwrap(), reference());
    let expected: Vec<Token> = serde_json::from_value(reference["tokens"].clone()).unwrap();
    assert_eq!(model.tokenize(reference["text"].as_str().unwrap(), true, true).unwrap(), expected);
}

/// By `llama-perplexity`'s method: whole chunks of 512 tokens, each scored on its second half.
#[test]
fn the_perplexity_is_within_one_percent_of_the_reference_files() {
    let (_cores, model) = (cores(), load_with_best_kernels(&pulled(SMALL)));
    let mut context = Context::new(&model, &settings(512)).unwrap();
    let mut surprises = Vec::new();
    for chunk in model.tokenize(PROSE, true, false).unwrap().chunks_exact(512) {
        context.clear();
        let rows = context.decode(chunk, 256, &NEVER).unwrap().chunks(model.vocabulary_size());
        surprises.extend(
            rows.zip(&chunk[257..])
                .map(|(row, &next)| -log_probabilities(row)[usize::try_from(next).unwrap()]),
        );
    }
    let perplexity = (surprises.iter().sum::<f64>() / surprises.len() as f64).exp();
    let expected = reference()["perplexity"].as_f64().unwrap();
    println!("perplexity {perplexity:.4}, against {expected}");
    assert!((perplexity / expected - 1.0).abs() < 0.01, "{perplexity} against {expected}");
}

#[test]
fn a_published_wordpiece_vocabulary_gives_the_originals_ids_in_every_script() {
    let model = Model::load_vocabulary(&generated("llama-cpp-models/ggml-vocab-bert-bge.gguf")).unwrap();
    // From `tokenizers`, with the tokenizer.json of all-MiniLM-L6-v2, which has the same vocabulary.
    for (text, ids) in [
        ("사과", &[101, 1461, 30006, 29991, 30012, 102][..]),
        ("수건", &[101, 1461, 30014, 29991, 30008, 30021, 102]),
        ("नमस्ते दुनिया", &[101, 1327, 29867, 29874, 29859, 1325, 29863, 29877, 29868, 29876, 102]),
        ("தமிழ் বাংলা", &[101, 100, 1368, 29914, 29882, 29909, 29914, 102]),
        ("İstanbul Café 世界!", &[101, 9960, 7668, 1745, 100, 999, 102]),
        (&"a".repeat(101), &[101, 100, 102]),
    ] {
        assert_eq!(model.tokenize(text, true, false).unwrap(), ids, "{text}");
    }
    assert!(!model.tokenize("a [SEP] b", false, false).unwrap().contains(&102));
    assert!(model.tokenize("a [SEP] b", false, true).unwrap().contains(&102));
}
