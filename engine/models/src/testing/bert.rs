//! Tiny synthetic encoders.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde_json::{Value as Json, json};

use super::Checkpoint;

const SPECIAL: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
/// Their ids start at 5. The last ones let the proof see how Hangul and Devanagari are normalized.
const PIECES: [&str; 14] =
    ["hello", "Hello", "cafe", "café", "##s", "!", "世", "a", "##a", "ᄒ", "##ᄀ", "##ᄋ", "दनय", "istanbul"];

impl Checkpoint {
    /// An uncased model as sentence-transformers saves it.
    pub fn embedder() -> Self {
        let mut checkpoint = Self::bert("BertModel", "");
        checkpoint.set_modules(&["Transformer", "Pooling", "Normalize"]);
        let pooling = json!({ "pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true });
        checkpoint.extras.insert("1_Pooling/config.json", pooling);
        checkpoint
    }

    pub fn ranker() -> Self {
        let mut checkpoint = Self::bert("BertForSequenceClassification", "bert.");
        checkpoint.config["id2label"] = json!({ "0": "LABEL_0" });
        checkpoint.add_with_bias("classifier", &[1, 32]);
        checkpoint
    }

    pub fn xlm_roberta(architecture: &str) -> Self {
        let prefix = if architecture == "XLMRobertaModel" { "" } else { "roberta." };
        let mut checkpoint = Self { tokenizer: unigram_tokenizer(), ..Self::bert(architecture, prefix) };
        if architecture.ends_with("MaskedLM") {
            checkpoint.add_with_bias("lm_head.dense", &[32, 32]);
        } else if architecture.ends_with("Classification") {
            checkpoint.config["id2label"] = json!({ "0": "LABEL_0" });
            checkpoint.add_with_bias("classifier.dense", &[32, 32]);
            checkpoint.add_with_bias("classifier.out_proj", &[1, 32]);
        }
        checkpoint
    }

    pub fn set_modules(&mut self, classes: &[&str]) {
        let module = |(index, class): (usize, &&str)| {
            let path = if index == 0 { String::new() } else { format!("{index}_{class}") };
            json!({ "path": path, "type": format!("sentence_transformers.models.{class}") })
        };
        self.extras.insert("modules.json", classes.iter().enumerate().map(module).collect());
    }

    fn bert(architecture: &str, prefix: &str) -> Self {
        let mut checkpoint = Self {
            config: json!({
                "architectures": [architecture], "vocab_size": 24, "hidden_size": 32, "intermediate_size": 64,
                "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 128,
            }),
            tokenizer: tokenizer(),
            settings: json!({}),
            extras: BTreeMap::new(),
            shapes: BTreeMap::from([(format!("{prefix}embeddings.position_ids"), vec![1, 128])]),
            dtype: Dtype::F16,
            shards: 1,
        };
        for (table, rows) in [("word", 24), ("position", 128), ("token_type", 2)] {
            checkpoint.shapes.insert(format!("{prefix}embeddings.{table}_embeddings.weight"), vec![rows, 32]);
        }
        checkpoint.add_with_bias(&format!("{prefix}embeddings.LayerNorm"), &[32]);
        checkpoint.add_with_bias(&format!("{prefix}pooler.dense"), &[32, 32]);
        let mut add =
            |name, shape| checkpoint.add_with_bias(&format!("{prefix}encoder.layer.0.{name}"), shape);
        add("attention.self.query", &[32, 32]);
        add("attention.self.key", &[32, 32]);
        add("attention.self.value", &[32, 32]);
        add("attention.output.dense", &[32, 32]);
        add("attention.output.LayerNorm", &[32]);
        add("intermediate.dense", &[64, 32]);
        add("output.dense", &[32, 64]);
        add("output.LayerNorm", &[32]);
        checkpoint
    }

    fn add_with_bias(&mut self, name: &str, shape: &[usize]) {
        self.shapes.insert(format!("{name}.weight"), shape.to_vec());
        self.shapes.insert(format!("{name}.bias"), vec![shape[0]]);
    }
}

fn tokenizer() -> Json {
    let vocab: BTreeMap<&str, u32> = SPECIAL.into_iter().chain(PIECES).zip(0..).collect();
    json!({
        "added_tokens": added_tokens(&SPECIAL),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": null, "lowercase": true,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3] },
        "model": {
            "type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    })
}

fn unigram_tokenizer() -> Json {
    let special = ["<s>", "<pad>", "</s>", "<unk>"];
    let pieces = [("▁", -4.0), ("▁hello", -3.0), ("▁cafe", -3.0), ("s", -3.0), ("▁cafes", -5.0)];
    json!({
        "added_tokens": added_tokens(&special),
        "normalizer": { "type": "Replace", "pattern": { "Regex": " {2,}" }, "content": " " },
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "add_prefix_space": true },
        "post_processor": { "type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2] },
        "model": { "unk_id": 3, "vocab": Vec::from_iter(special.map(|text| (text, 0.0)).iter().chain(&pieces)) },
    })
}

/// They have the first ids.
fn added_tokens(texts: &[&str]) -> Json {
    let token = |(id, text)| {
        json!({
            "id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    texts.iter().enumerate().map(token).collect()
}
