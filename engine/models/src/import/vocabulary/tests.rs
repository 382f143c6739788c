use numaserve_llama::Model;
use serde_json::json;

use crate::gguf::{Metadata, Value};
use crate::import::{ImportPlan, Slot};
use crate::testing::{Checkpoint, Home, assert_refused};

fn metadata(checkpoint: &Checkpoint, home: &Home) -> Metadata {
    let slot = Slot::new(&home.environment(), "tiny", "", None).unwrap();
    ImportPlan::read(&checkpoint.save(home), "tiny", &slot).unwrap().metadata
}

fn imported(checkpoint: &Checkpoint) -> Model {
    let home = Home::new();
    checkpoint.save(&home);
    Model::load(&home.resolve_local("tiny").unwrap(), None).unwrap()
}

fn text(text: &str) -> Value {
    Value::Text(text.to_owned())
}

#[test]
fn the_pre_tokenizer_is_the_one_that_gives_the_same_ids() {
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split =
        json!({ "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false });
    let digits = json!({ "type": "Digits", "individual_digits": true });
    let bytes = |use_regex| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    for (steps, ignore_merges, expected) in [
        (json!([bytes(true)]), false, "gpt-2"),
        (json!([digits, bytes(true)]), false, "smollm"),
        (json!([split, bytes(false)]), true, "llama-bpe"),
        (json!([split, bytes(false)]), false, "dbrx"),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.tokenizer["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": steps });
        checkpoint.tokenizer["model"]["ignore_merges"] = json!(ignore_merges);
        assert_eq!(metadata(&checkpoint, &Home::new()).get("tokenizer.ggml.pre"), Some(&text(expected)));
    }
}

#[test]
fn a_tokenizer_that_llama_cpp_cannot_match_is_refused() {
    let (home, mut checkpoint) = (Home::new(), Checkpoint::llama());
    checkpoint.tokenizer["normalizer"] = json!({ "type": "NFKC" });
    checkpoint.save(&home);
    assert_refused(home.resolve_local("tiny"), "ids for \"1 12 123");
}

#[test]
fn a_byte_fallback_tokenizer_merges_in_the_same_order() {
    let mut checkpoint = Checkpoint::llama();
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let alphabet = bytes.chain(["▁", "H", "e", "l"].map(str::to_owned)).collect();
    checkpoint.set_vocabulary(alphabet, &[["e", "l"], ["H", "e"], ["▁", "H"]]);
    checkpoint.tokenizer["model"]["byte_fallback"] = json!(true);
    checkpoint.tokenizer["normalizer"] = json!({ "type": "Sequence", "normalizers": [
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ] });
    checkpoint.settings["tokenizer_class"] = json!("LlamaTokenizer");
    checkpoint.settings["add_bos_token"] = json!(true);
    assert_eq!(
        imported(&checkpoint).tokenize("Hel!", true, true).unwrap(),
        [1, 265, 263, 3 + i32::from(b'!')]
    );
}

#[test]
fn the_start_token_is_added_only_if_the_tokenizer_adds_it() {
    let mut checkpoint = Checkpoint::llama();
    assert_eq!(imported(&checkpoint).tokenize("He", true, true).unwrap(), [259]);
    let sequence = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    checkpoint.tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, sequence],
        "pair": [sequence],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [1], "tokens": ["<s>"] } },
    });
    assert_eq!(imported(&checkpoint).tokenize("He", true, true).unwrap(), [1, 259]);
}

#[test]
fn the_end_tokens_of_the_config_stop_an_answer_too() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["eos_token_id"] = json!([0, 2]);
    let model = imported(&checkpoint);
    assert_eq!([0, 1, 2].map(|token| model.ends_generation(token)), [true, false, true]);
}

#[test]
fn the_chat_template_comes_from_its_file_or_else_the_settings() {
    let (home, mut checkpoint) = (Home::new(), Checkpoint::llama());
    let template = |checkpoint: &Checkpoint, key| metadata(checkpoint, &home).get(key).cloned();
    assert_eq!(template(&checkpoint, "tokenizer.chat_template"), Some(text("inline")));
    checkpoint.settings["chat_template"] =
        json!([{ "name": "default", "template": "plain" }, { "name": "tool_use", "template": "tools" }]);
    assert_eq!(template(&checkpoint, "tokenizer.chat_template"), Some(text("plain")));
    assert_eq!(template(&checkpoint, "tokenizer.chat_template.tool_use"), Some(text("tools")));
    home.write("tiny/chat_template.jinja", "\u{feff}file");
    assert_eq!(template(&checkpoint, "tokenizer.chat_template"), Some(text("file")));
}
