//! Each runtime is its options' names and the values that they list, laid out as its `--help` does.

use serde_json::{Value, json};

use super::*;

const COMMON: &str = "-m, --model FNAME\n--port PORT\n-t, --threads N\n-tb, --threads-batch N\n-c, --ctx-size N\n\
    -b, --batch-size N\n-ub, --ubatch-size N\n-np, --parallel N\n--api-key-file FNAME\n-cram, --cache-ram N\n\
    -ctv, --cache-type-v TYPE\n--log-disable\n--chat-template-file FILE\n--reasoning-budget N\n";
const UPSTREAM: &str = "--host HOST   or a path that ends in\n                     .sock\n--jinja, --no-jinja\n\
    -fa, --flash-attn [on|off|auto]\n--context-shift, --no-context-shift\n--spec-draft-n-max N\n\
    --spec-draft-model, -md, --model-draft FNAME\n--spec-ngram-simple-size-m N\n\
    -fit, --fit [on|off]\n--webui, --no-webui\n\
    --spec-type none,draft-simple,draft-eagle3,draft-mtp,ngram-simple,ngram-mod\n\
    --draft, --draft-n, --draft-max N   the argument has been removed\n";
const STOCK: &str =
    "-lm, --load-mode MODE\n-ctk, --cache-type-k TYPE\n                     f16, q8_0, q4_0\n";
const FORK: &str =
    "--mmap, --no-mmap\n-ctk, --cache-type-k TYPE\n                     f16, q8_0, q4_0, turbo2, turbo3\n";
const IK: &str = "         --host HOST\n         --jinja\n  -fa, --flash-attn (auto|on|off|0|1)\n         --no-mmap\n  \
    -ptcall, --parallel-tool-calls\n         --no-context-shift\n  -ctk,  --cache-type-k TYPE\n         --log-new\n  \
    --fit\n  --webui NAME\n                     - none\n  \
    -md,   --model-draft FNAME\n  --spec-type SPEC[:k=v,...]\n                     none, draft, mtp, ngram-simple\n\
    \x20                    --model-draft FILE --spec-type mtp:n_max=1\n";

fn translated(own: &str, mut engine: Value) -> Result<String, String> {
    let shared = if own == IK { "" } else { UPSTREAM };
    let help = Help::new([COMMON, shared, own].concat()).unwrap();
    let arguments = engine.get("arguments").cloned().unwrap_or(json!([]));
    engine["runtime"] = json!({"program": "server", "arguments": arguments});
    let spec: WorkerSpec = serde_json::from_value(json!({
        "model_files": ["m.gguf"], "socket": "0.sock", "context": 4096, "engine": engine, "drops_page_cache": false,
        "threads": {"prefill": [0, 1], "decode": [1]}, "prompt_cache": {"memory_bytes": 0}, "chat": {"reasoning": {}},
        "defaults": numaserve_protocol::RequestDefaults::default(), "batch_tokens": 512,
    })).unwrap();
    let port = (!help.offers("--host", "sock")).then_some(9000);
    translate(&help, &spec, &Files::of(&spec), port).map(|words| words.join(" ") + " ")
}

fn assert_has(own: &str, engine: Value, parts: &[&str]) {
    let flags = translated(own, engine).unwrap();
    parts.iter().for_each(|part| assert!(flags.contains(&format!("{part} ")), "no {part} in {flags}"));
}

#[test]
fn harmful_defaults_are_corrected_in_each_runtimes_spelling() {
    let all = [
        "--threads 1 --threads-batch 2 --ctx-size 4096 --parallel 1",
        "--no-context-shift",
        "--cache-ram 0",
        "--jinja",
    ];
    [STOCK, FORK, IK].into_iter().for_each(|own| assert_has(own, json!({}), &all));
    assert_has(STOCK, json!({}), &["--load-mode none", "--host 0.runtime.sock"]);
    assert_has(FORK, json!({}), &["--no-mmap", "--host 0.runtime.sock"]);
    assert_has(
        IK,
        json!({}),
        &["--no-mmap", "--parallel-tool-calls", "--log-disable", "--port 9000 --api-key-file 0.key"],
    );
}

#[test]
fn a_switch_gets_no_value() {
    assert_has(STOCK, json!({}), &["--no-webui --fit off --cache-ram 0"]);
    assert_has(IK, json!({}), &["--webui none"]);
    assert!(!translated(IK, json!({})).unwrap().contains("--fit"));
}

#[test]
fn speculation_is_spelled_for_each() {
    let with = |kind| json!({"speculation": kind, "draft_tokens": 3, "draft_model": (kind == "Draft").then_some("d")});
    for own in [STOCK, FORK] {
        assert_has(own, with("Ngram"), &["--spec-type ngram-simple --spec-ngram-simple-size-m 3"]);
        assert_has(own, with("Draft"), &["--model-draft d --spec-type draft-simple --spec-draft-n-max 3"]);
        assert_has(own, with("Mtp"), &["--spec-type draft-mtp --spec-draft-n-max 3"]);
    }
    assert_has(IK, with("Ngram"), &["--spec-type ngram-simple:n_max=3"]);
    assert_has(IK, with("Draft"), &["--model-draft d --spec-type draft:n_max=3"]);
    assert_has(IK, json!({"speculation": "Mtp"}), &["--spec-type mtp"]);
}

#[test]
fn what_a_runtime_cannot_honour_is_an_error() {
    assert_has(FORK, json!({"kv_cache": "Turbo3"}), &["--cache-type-k turbo3 --cache-type-v turbo3"]);
    assert_has(IK, json!({"kv_cache": "Q8_0"}), &["--cache-type-k q8_0 --cache-type-v q8_0"]);
    for own in [STOCK, IK] {
        assert!(
            translated(own, json!({"kv_cache": "Turbo3"})).unwrap_err().contains("does not offer turbo3")
        );
    }
    assert!(translated("", json!({})).unwrap_err().contains("only map the weights"));
}

#[test]
fn extra_arguments_come_last_unless_they_would_undo_the_plan() {
    assert!(translated(STOCK, json!({"arguments": ["-ngl", "99"]})).unwrap().ends_with(" -ngl 99 "));
    assert!(
        translated(STOCK, json!({"arguments": ["--numa", "distribute"]})).unwrap_err().contains("--numa")
    );
}
