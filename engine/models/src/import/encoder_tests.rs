use numaserve_llama::{Model, Quantization};
use serde_json::{Value as Json, json};

use crate::error::Result;
use crate::gguf::Header;
use crate::testing::{COMMIT, Checkpoint, Home, MockHub, assert_may_mend, assert_refused};

const POOLING: &str = "1_Pooling/config.json";

fn import(checkpoint: &Checkpoint) -> Result<Model> {
    let home = Home::new();
    checkpoint.save(&home);
    Ok(Model::load(&home.resolve_local("tiny")?, None).unwrap())
}

fn pooling_type(checkpoint: &Checkpoint) -> Result<u32> {
    Ok(import(checkpoint)?.metadata(c"bert.pooling_type").unwrap())
}

fn embedder_with(file: &'static str, content: Json) -> Checkpoint {
    let mut checkpoint = Checkpoint::embedder();
    checkpoint.extras.insert(file, content);
    checkpoint
}

#[test]
fn llama_cpp_loads_both_encoders_in_every_quantization() {
    for (checkpoint, pooling) in [(Checkpoint::embedder(), 1), (Checkpoint::ranker(), 4)] {
        let home = Home::new();
        checkpoint.save(&home);
        for mix in Quantization::ALL {
            let model =
                Model::load(&home.resolve_local(&format!("tiny:{}", mix.name)).unwrap(), None).unwrap();
            assert_eq!((model.vocabulary_size(), model.trained_context()), (24, 128));
            assert_eq!(model.metadata(c"bert.pooling_type"), Some(pooling));
            assert_eq!(model.metadata(c"bert.attention.causal"), Some(false));
        }
    }
}

#[test]
fn only_a_cross_encoder_keeps_its_head_and_both_keep_their_token_types_exact() {
    let head = ["cls.bias", "cls.output.bias", "cls.output.weight", "cls.weight"];
    for (checkpoint, expected) in [(Checkpoint::embedder(), &[][..]), (Checkpoint::ranker(), &head)] {
        let home = Home::new();
        checkpoint.save(&home);
        let tensors = Header::read(&home.resolve_local("tiny").unwrap()).unwrap().tensors;
        let names = tensors.iter().map(|tensor| str::from_utf8(&tensor.name).unwrap());
        let mut found = Vec::from_iter(names.filter(|name| name.starts_with("cls")));
        found.sort_unstable();
        assert_eq!(found, expected);
        let types = tensors.iter().find(|tensor| tensor.name == b"token_types.weight").unwrap();
        assert_eq!((types.format, types.elements), (0, 2 * 32));
    }
}

#[test]
fn xlm_roberta_loses_its_unused_positions_and_keeps_its_tokenizer() {
    for (architecture, pooling) in
        [("XLMRobertaModel", 1), ("XLMRobertaForMaskedLM", 1), ("XLMRobertaForSequenceClassification", 4)]
    {
        let model = import(&Checkpoint::xlm_roberta(architecture)).unwrap();
        assert_eq!((model.trained_context(), model.metadata(c"bert.pooling_type")), (126, Some(pooling)));
        // "cafes" could also be "▁cafe" and "s", which score less together.
        assert_eq!(model.tokenize(" hello  cafes ✅✅", true, false).unwrap(), [0, 5, 8, 4, 3, 2]);
        assert!(!model.has_segments(), "it has two token types, but its pairs use only the first");
    }
}

#[test]
fn wordpiece_follows_the_normalizers_case_and_accents() {
    for (lowercase, strip_accents, hello, cafe) in
        [(true, None, 5, 7), (true, Some(false), 5, 8), (false, None, 6, 8), (false, Some(true), 6, 7)]
    {
        let mut checkpoint = Checkpoint::embedder();
        checkpoint.tokenizer["normalizer"]["lowercase"] = json!(lowercase);
        checkpoint.tokenizer["normalizer"]["strip_accents"] = json!(strip_accents);
        let ids = import(&checkpoint).unwrap().tokenize("Hello cafés!世 s", true, true).unwrap();
        assert_eq!(ids, [2, hello, cafe, 9, 10, 11, 1, 3]);
    }
}

#[test]
fn a_wordpiece_tokenizer_that_llama_cpp_cannot_match_is_refused() {
    for (key, value, words) in [
        ("pre_tokenizer", json!({ "type": "WhitespaceSplit" }), "ids for \"Hello, world!"),
        ("post_processor", Json::Null, "no token to start a text"),
    ] {
        let mut checkpoint = Checkpoint::embedder();
        checkpoint.tokenizer[key] = value;
        assert_refused(pooling_type(&checkpoint), words);
    }
}

#[test]
fn the_pooling_is_the_one_that_sentence_transformers_would_use() {
    for (settings, expected) in [
        (json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }), 2),
        (json!({ "pooling_mode_lasttoken": true, "include_prompt": true }), 3),
        (json!({ "pooling_mode": "cls" }), 2),
        (json!({ "pooling_mode": ["mean"] }), 1),
    ] {
        assert_eq!(pooling_type(&embedder_with(POOLING, settings)).unwrap(), expected);
    }
    let mut bare = Checkpoint::embedder();
    bare.extras.clear();
    assert_eq!(pooling_type(&bare).unwrap(), 1);
}

#[test]
fn the_length_at_which_texts_are_cut_is_recorded() {
    let settings = json!({ "max_seq_length": 100, "do_lower_case": true });
    let mut checkpoint = embedder_with("sentence_bert_config.json", settings);
    assert_eq!(import(&checkpoint).unwrap().metadata(c"numaserve.max_seq_length"), Some(100));
    checkpoint.tokenizer["normalizer"]["lowercase"] = json!(false);
    assert_refused(pooling_type(&checkpoint), "lowers the case");
}

#[test]
fn a_pipeline_that_cannot_be_reproduced_is_refused() {
    let prompts = json!({ "default_prompt_name": "query", "prompts": { "query": "query: " } });
    for (file, content, words) in [
        (POOLING, json!({ "pooling_mode_max_tokens": true }), "pooling is max_tokens"),
        (POOLING, json!({ "pooling_mode": ["cls", "mean"] }), "pooling is cls with mean"),
        (POOLING, json!({}), "names no pooling"),
        ("modules.json", json!([{ "path": "", "type": "own.Transformer" }]), "own.Transformer module"),
        ("config_sentence_transformers.json", prompts, "default prompt"),
    ] {
        assert_refused(pooling_type(&embedder_with(file, content)), words);
    }
    for (mut checkpoint, modules, words) in [
        (Checkpoint::embedder(), &["Transformer", "Pooling", "Dense"][..], "Dense module"),
        (Checkpoint::embedder(), &["Transformer"], "no Pooling module"),
        (Checkpoint::ranker(), &["Transformer", "Pooling"], "Pooling module"),
    ] {
        checkpoint.set_modules(modules);
        assert_refused(pooling_type(&checkpoint), words);
    }
}

#[test]
fn a_bert_that_would_be_imported_wrongly_is_refused() {
    for (key, value, words) in [
        ("architectures", json!(["MPNetModel"]), "its architecture is MPNetModel"),
        ("id2label", json!({ "0": "no", "1": "maybe", "2": "yes" }), "classifier of 3 labels"),
        ("id2label", Json::Null, "classifier of 2 labels"),
        ("hidden_act", json!("relu"), "activation is relu"),
        ("position_embedding_type", json!("relative_key"), "positions are relative_key"),
        ("is_decoder", json!(true), "causal attention"),
        ("auto_map", json!({ "AutoModel": "own.Model" }), "own model code"),
        ("num_attention_heads", json!(5), "does not divide"),
        ("type_vocab_size", json!(1), "where config.json implies [1, 32]"),
    ] {
        let mut checkpoint = Checkpoint::ranker();
        checkpoint.config[key] = value;
        assert_refused(pooling_type(&checkpoint), words);
    }
}

#[test]
fn the_pipeline_is_downloaded_and_judged_before_the_weights() {
    let hub = MockHub::new(embedder_with(POOLING, json!({ "pooling_mode": "cls" })).files());
    let path = Home::new().pull("org/repo", &hub).unwrap();
    assert!(hub.was_asked_for(POOLING) && path.to_str().unwrap().ends_with(".gguf"));

    let hub = MockHub::new(embedder_with(POOLING, json!({ "pooling_mode": "max" })).files());
    assert_refused(Home::new().pull("org/repo", &hub), "pooling is max");
    assert!(!hub.was_asked_for(".safetensors"));
}

#[test]
fn an_embedder_that_another_client_cached_is_not_imported_without_its_pooling() {
    let (home, root) = (Home::new(), ".cache/huggingface/hub/models--org--repo");
    home.write(&format!("{root}/refs/main"), COMMIT);
    let cache = |checkpoint: Checkpoint| {
        for (name, bytes) in checkpoint.files() {
            home.write(&format!("{root}/snapshots/{COMMIT}/{name}"), bytes);
        }
        home.resolve_offline("org/repo")
    };
    let bare = Checkpoint { extras: [].into(), ..Checkpoint::embedder() };
    assert_may_mend(cache(bare), "not wholly in the cache");
    let path = cache(embedder_with(POOLING, json!({ "pooling_mode": "cls" }))).unwrap();
    assert_eq!(Header::read(&path).unwrap().integer("bert.pooling_type"), Some(2));
}

#[test]
fn a_changed_pipeline_renames_an_encoders_import_but_not_a_decoders() {
    for (checkpoint, is_renamed) in [(Checkpoint::embedder(), true), (Checkpoint::llama(), false)] {
        let home = Home::new();
        checkpoint.save(&home);
        let before = home.resolve_local("tiny").unwrap();
        home.write(&format!("tiny/{POOLING}"), r#"{ "pooling_mode": "cls" }"#);
        assert_eq!(home.resolve_local("tiny").unwrap() != before, is_renamed);
    }
}
