use std::fs;
use std::os::unix::fs::MetadataExt;

use numaserve_llama::{Model, Quantization};
use safetensors::Dtype;
use serde_json::json;

use super::architecture::Architecture;
use super::shards::stored_tensors;
use super::tensors;
use crate::error::Result;
use crate::gguf::Value;
use crate::testing::{Checkpoint, Home, assert_refused};

const STORE: &str = ".cache/numaserve/imports/v1";

fn import(checkpoint: &Checkpoint) -> Result<Vec<u8>> {
    let home = Home::new();
    checkpoint.save(&home);
    let path = home.resolve_local("tiny")?;
    Model::load(&path, None).unwrap();
    Ok(fs::read(path).unwrap())
}

/// The first element of each row of a tensor of the GGUF.
fn rows(checkpoint: Checkpoint, name: &str) -> Vec<f32> {
    let home = Home::new();
    let folder = Checkpoint { dtype: Dtype::F32, ..checkpoint }.save(&home);
    let (architecture, shards) = (Architecture::read(&folder).unwrap(), stored_tensors(&folder).unwrap());
    let steps = tensors::plan(&architecture, &shards).unwrap();
    let step = steps.iter().find(|step| step.entry().name == name).unwrap();
    let columns = step.entry().shape[1..].last().copied().unwrap_or(1);
    step.data()
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .step_by(columns)
        .map(|&bytes| f32::from_le_bytes(bytes))
        .collect()
}

#[test]
fn llama_cpp_loads_both_families_in_every_quantization() {
    for checkpoint in [Checkpoint::llama(), Checkpoint::granite()] {
        let home = Home::new();
        checkpoint.save(&home);
        for mix in Quantization::ALL {
            let model =
                Model::load(&home.resolve_local(&format!("tiny:{}", mix.name)).unwrap(), None).unwrap();
            assert_eq!((model.vocabulary_size(), model.trained_context()), (288, 128));
        }
    }
}

#[test]
fn the_float_format_and_the_shards_make_no_difference() {
    let import = |dtype, shards| import(&Checkpoint { dtype, shards, ..Checkpoint::granite() }).unwrap();
    assert!(import(Dtype::F32, 1) == import(Dtype::F16, 3));
    assert!(import(Dtype::F32, 1) == import(Dtype::BF16, 2));
}

#[test]
fn rows_that_rotate_together_become_neighbours() {
    let paired = [0u8, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15].map(f32::from);
    assert_eq!(rows(Checkpoint::llama(), "blk.0.attn_k.weight"), paired);
    assert_eq!(rows(Checkpoint::llama(), "blk.0.attn_q.weight")[..16], paired);
    assert!(rows(Checkpoint::llama(), "blk.0.attn_v.weight").is_sorted());

    let mut biased = Checkpoint::llama();
    biased.config["attention_bias"] = json!(true);
    for (name, length) in [("q", 32), ("k", 16), ("v", 16), ("o", 32)] {
        biased.add(&format!("self_attn.{name}_proj.bias"), &[length]);
    }
    import(&biased).unwrap();
    assert_eq!(rows(biased, "blk.0.attn_k.bias"), paired);
}

#[test]
fn each_experts_rows_are_its_gate_and_then_its_up_projection() {
    let gate: Vec<f32> = (0..64u8).chain(128..192).map(f32::from).collect();
    let up: Vec<f32> = gate.iter().map(|row| row + 64.0).collect();
    assert_eq!(rows(Checkpoint::granite(), "blk.0.ffn_gate_exps.weight"), gate);
    assert_eq!(rows(Checkpoint::granite(), "blk.0.ffn_up_exps.weight"), up);
}

#[test]
fn an_untied_head_is_required_and_kept() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["tie_word_embeddings"] = json!(false);
    assert_refused(import(&checkpoint), "lacks the tensor `lm_head.weight`");
    checkpoint.shapes.insert("lm_head.weight".to_owned(), vec![288, 32]);
    import(&checkpoint).unwrap();
    assert_eq!(rows(checkpoint, "output.weight").len(), 288);
}

#[test]
fn llama3_scaling_slows_only_the_low_frequencies() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["rope_parameters"] = json!({
        "rope_type": "llama3", "rope_theta": 500_000.0, "factor": 8.0,
        "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    });
    import(&checkpoint).unwrap();
    let divisors = rows(checkpoint, "rope_freqs.weight");
    // The third frequency turns 1.8438 times in 8192 positions, 0.28128 of the way from 1 to 4.
    let expected = [1.0, 1.0, 2.6945, 8.0];
    assert!(
        divisors.len() == 4 && divisors.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3),
        "{divisors:?}"
    );
}

#[test]
fn linear_scaling_becomes_metadata() {
    let (home, mut checkpoint) = (Home::new(), Checkpoint::llama());
    checkpoint.config["rope_scaling"] = json!({ "type": "linear", "factor": 4 });
    let metadata = Architecture::read(&checkpoint.save(&home)).unwrap().metadata;
    assert_eq!(metadata.get("llama.rope.scaling.type"), Some(&Value::Text("linear".to_owned())));
    assert_eq!(metadata.get("llama.rope.scaling.factor"), Some(&Value::F32(4.0)));
}

#[test]
fn what_would_be_imported_wrongly_is_refused() {
    for (key, value, words) in [
        ("architectures", json!(["MPNetModel"]), "use a GGUF of it"),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 4 }), "rope scaling is yarn"),
        ("rope_scaling", json!({ "factor": 4 }), "rope scaling is not named"),
        ("partial_rotary_factor", json!(0.5), "part of each head"),
        ("quantization_config", json!({ "bits": 4 }), "already quantized"),
        ("auto_map", json!({ "AutoModelForCausalLM": "own.Model" }), "own model code"),
        ("hidden_act", json!("gelu"), "activation is gelu"),
        ("num_attention_heads", json!(0), "not as expected"),
        ("num_hidden_layers", json!(4_000_000_000u32), "too many layers"),
        ("num_hidden_layers", json!(2), "lacks the tensor `model.layers.1."),
        ("intermediate_size", json!(32), "where config.json implies [32, 32]"),
        ("vocab_size", json!(100), "the model only 100 tokens"),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config[key] = value;
        assert_refused(import(&checkpoint), words);
    }
    assert_refused(import(&Checkpoint { dtype: Dtype::I32, ..Checkpoint::llama() }), "I32 weights");
    let mut checkpoint = Checkpoint::llama();
    checkpoint.add("self_attn.rotary_emb.inv_freq", &[4]);
    import(&checkpoint).unwrap();
    checkpoint.add("self_attn.q_norm.weight", &[8]);
    assert_refused(import(&checkpoint), "unknown tensor");
}

#[test]
fn damaged_weights_are_named() {
    let (home, checkpoint) = (Home::new(), Checkpoint::llama());
    checkpoint.save(&home);
    let weights = &checkpoint.files()["model.safetensors"];
    for (bytes, words) in [
        (&weights[..weights.len() - 1], "truncated"),
        (&weights[..20], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        home.write("tiny/model.safetensors", bytes);
        assert_refused(home.resolve_local("tiny"), words);
    }
}

#[test]
fn a_byte_order_mark_changes_nothing() {
    let (home, checkpoint) = (Home::new(), Checkpoint { shards: 2, ..Checkpoint::llama() });
    for (name, bytes) in checkpoint.files() {
        let mark = if name.ends_with(".json") { "\u{feff}" } else { "" };
        home.write(&format!("tiny/{name}"), [mark.as_bytes(), &bytes].concat());
    }
    assert!(fs::read(home.resolve_local("tiny").unwrap()).unwrap() == import(&checkpoint).unwrap());
}

#[test]
fn an_import_is_kept_until_it_is_damaged_or_its_checkpoint_changes() {
    let home = Home::new();
    Checkpoint::llama().save(&home);
    let path = home.resolve_local("tiny").unwrap();
    let written = || home.resolve_local("tiny").unwrap().metadata().unwrap().modified().unwrap();
    assert_eq!(written(), written());

    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
    assert!(fs::read(home.resolve_local("tiny").unwrap()).unwrap() == bytes);

    home.write(
        "tiny/model.safetensors",
        &Checkpoint { dtype: Dtype::F32, ..Checkpoint::llama() }.files()["model.safetensors"],
    );
    assert_ne!(home.resolve_local("tiny").unwrap(), path);
}

#[test]
fn simultaneous_imports_make_one_file_and_clear_what_a_killed_one_left() {
    let home = Home::new();
    Checkpoint::llama().save(&home);
    home.write(&format!("{STORE}/.unfinished/quantized"), "GGUF");
    let inode = || home.resolve_local("tiny").unwrap().metadata().unwrap().ino();
    let inodes =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(inode)).map(|thread| thread.join().unwrap()));
    assert_eq!(inodes, [inodes[0]; 4]);
    let mut left: Vec<_> = home.path(STORE).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    left.sort();
    assert_eq!(left, [home.path(STORE).join(".lock"), home.resolve_local("tiny").unwrap()]);
}

/// The fixture is what version 1 stored after pulling `Checkpoint::llama`. It must never be made anew.
#[test]
fn a_cache_of_version_1_is_found_and_opened() {
    let cache = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cache-v1");
    let path =
        Home::new().resolve_with("org/repo", &[("XDG_CACHE_HOME", cache), ("HF_HUB_OFFLINE", "1")]).unwrap();
    assert!(path.starts_with(cache));
    let model = Model::load(&path, None).unwrap();
    assert_eq!(model.metadata(c"numaserve.import.version"), Some(1));
    assert_eq!(model.tokenize("<s>Hell12", true, true).unwrap(), [1, 261, 262]);
}
