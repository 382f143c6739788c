use std::fs;

use serde_json::json;

use crate::ModelSource;
use crate::testing::{
    COMMIT, Checkpoint, Home, MockHub, assert_may_mend, assert_refused, environment, gguf, gguf_part,
};

const CACHE: &str = ".cache/huggingface/hub";

fn hub_of(names: &[&str]) -> MockHub {
    MockHub::new(names.iter().map(|&name| (name, [gguf(), name.into()].concat())))
}

fn in_snapshot(name: &str) -> String {
    format!("{CACHE}/models--org--repo/snapshots/{COMMIT}/{name}")
}

#[test]
fn the_quantization_chooses_the_file() {
    let home = Home::new();
    let hub = hub_of(&[
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m-BF16.gguf",
        "mmproj-F16.gguf",
        "m-Q5_0.gguf",
        "m-fast-Q5_0.gguf",
        "Q6_K/m #1.gguf",
    ]);
    for (quant, name) in [
        ("", "m-Q4_K_M.gguf"),
        (":ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":q6_k", "Q6_K/m #1.gguf"),
        (":m-Q5_0.gguf", "m-Q5_0.gguf"),
    ] {
        assert_eq!(home.pull(&format!("org/repo{quant}"), &hub).unwrap(), home.path(&in_snapshot(name)));
    }
    assert_refused(home.pull("org/repo:Q4_K", &hub), "has no Q4_K file");
    assert_refused(home.pull("org/repo:F16", &hub), "UD-Q4_K_XL");
    assert_refused(home.pull("org/repo:Q5_0", &hub), "m-Q5_0, m-fast-Q5_0");
}

#[test]
fn the_only_model_is_the_default() {
    let (home, hub) = (Home::new(), hub_of(&["m-MXFP4.gguf", "mmproj-m-Q4_K_M.gguf"]));
    assert!(home.pull("org/repo", &hub).unwrap().ends_with("m-MXFP4.gguf"));
    assert_refused(home.pull("org/repo:Q8_0", &hub), "after a colon: MXFP4");
    assert_refused(Home::new().pull("org/repo", &hub_of(&["pytorch_model.bin"])), "neither a GGUF nor");
}

#[test]
fn a_split_model_lands_in_the_standard_cache_and_then_needs_no_network() {
    let [first, second] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let (home, hub) = (Home::new(), MockHub::new([(first, gguf_part(0, 2)), (second, gguf_part(1, 2))]));
    let path = home.pull("org/repo", &hub).unwrap();
    assert!(path.is_symlink());
    assert_eq!(hf_hub::Cache::new(home.path(CACHE)).model("org/repo".to_owned()).get(first).unwrap(), path);

    hub.state().requests.clear();
    assert_eq!(home.pull("org/repo", &hub).unwrap(), path);
    assert_eq!(hub.state().requests, []);

    fs::remove_file(home.path(&in_snapshot(second)).canonicalize().unwrap()).unwrap();
    assert_may_mend(home.resolve_offline("org/repo"), "HF_HUB_OFFLINE");
    assert_eq!(home.pull("org/repo", &hub).unwrap(), path);
    assert!(hub.was_asked_for(second) && !hub.was_asked_for(first));
}

#[test]
fn one_cached_quantization_is_not_taken_for_the_only_one() {
    let (home, hub) = (Home::new(), hub_of(&["m-Q4_K_M.gguf", "m-Q8_0.gguf"]));
    home.pull("org/repo:Q8_0", &hub).unwrap();
    assert_may_mend(home.resolve_offline("org/repo"), "not wholly in the cache");
    assert!(home.pull("org/repo", &hub).unwrap().ends_with("m-Q4_K_M.gguf"));
}

#[test]
fn a_cache_that_another_client_filled_is_used_only_when_it_is_enough() {
    let home = Home::new();
    home.write(&format!("{CACHE}/models--org--repo/refs/main"), COMMIT);
    let path = home.write(&in_snapshot("m-Q6_K.gguf"), gguf());
    assert_eq!(home.resolve_offline("org/repo:Q6_K").unwrap(), path);
    assert_may_mend(home.resolve_offline("org/repo"), "not wholly in the cache");

    let checkpoint = Checkpoint { settings: json!({ "eos_token": "</s>" }), ..Checkpoint::llama() };
    for (name, bytes) in checkpoint.files() {
        home.write(&in_snapshot(&name), bytes);
    }
    assert_may_mend(home.resolve_offline("org/repo"), "not wholly in the cache");
    home.write(&in_snapshot("chat_template.jinja"), "template");
    assert!(home.resolve_offline("org/repo").unwrap().to_str().unwrap().ends_with("-Q8_0.gguf"));
}

#[test]
fn a_cut_download_is_no_model_and_the_next_try_finishes_it() {
    for ignores_ranges in [false, true] {
        let (home, hub) = (Home::new(), MockHub::new([("m.gguf", gguf())]));
        hub.state().cut_at = Some(200);
        assert_may_mend(home.pull("org/repo", &hub), "cannot reach");
        assert!(!home.path(&in_snapshot("m.gguf")).exists());
        assert_may_mend(home.resolve_offline("org/repo"), "not wholly in the cache");

        hub.state().cut_at = None;
        hub.state().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read(home.pull("org/repo", &hub).unwrap()).unwrap(), gguf());
        assert_eq!(hub.state().requests.last().unwrap(), &("/store/m.gguf".to_owned(), 200));
    }
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gains() {
    let (home, hub) = (Home::new(), MockHub::new([("m.gguf", gguf())]));
    hub.state().cut_every = Some(50);
    assert_eq!(fs::read(home.pull("org/repo", &hub).unwrap()).unwrap(), gguf());
}

#[test]
fn a_corrupted_download_is_discarded() {
    let (home, hub) = (Home::new(), MockHub::new([("m.gguf", gguf())]));
    hub.state().corrupts = true;
    assert_may_mend(home.pull("org/repo", &hub), "arrived damaged");
    hub.state().corrupts = false;
    assert_eq!(fs::read(home.pull("org/repo", &hub).unwrap()).unwrap(), gguf());
}

#[test]
fn gated_missing_and_unreachable_are_told_apart() {
    let (home, hub) = (Home::new(), hub_of(&["m.gguf"]));
    hub.state().gate_token = Some("secret");
    assert_refused(home.pull("org/repo", &hub), "is gated");
    home.resolve_with("org/repo", &[("HF_ENDPOINT", &hub.endpoint), ("HF_TOKEN", "secret")]).unwrap();
    assert_refused(home.pull("org/other", &hub), "check the spelling");

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    assert_may_mend(home.resolve_with("org/other", &[("HF_ENDPOINT", &endpoint)]), "cannot reach");
}

#[test]
fn offline_mode_asks_nothing() {
    let hub = hub_of(&["m.gguf"]);
    let variables = [("HF_ENDPOINT", &*hub.endpoint), ("HF_HUB_OFFLINE", "TRUE")];
    assert_may_mend(Home::new().resolve_with("org/repo", &variables), "HF_HUB_OFFLINE");
    assert_eq!(hub.state().requests, []);
}

#[test]
fn a_checkpoint_is_refused_before_its_weights_are_downloaded() {
    let (mut foreign, mut lower_casing) = (Checkpoint::llama(), Checkpoint::llama());
    foreign.config["architectures"] = json!(["Qwen3ForCausalLM"]);
    lower_casing.tokenizer["normalizer"] = json!({ "type": "Lowercase" });
    for (checkpoint, model, words) in [
        (foreign, "org/repo", "Qwen3ForCausalLM"),
        (lower_casing, "org/repo", "use a GGUF of it"),
        (Checkpoint::llama(), "org/repo:Q9", "choose one of F32"),
    ] {
        let hub = MockHub::new(checkpoint.files());
        assert_refused(Home::new().pull(model, &hub), words);
        assert!(!hub.was_asked_for(".safetensors"));
    }
}

#[test]
fn a_cached_checkpoint_is_imported_without_the_network_and_the_import_outlives_it() {
    let (home, hub) = (Home::new(), MockHub::new(Checkpoint { shards: 3, ..Checkpoint::llama() }.files()));
    let path = home.pull("org/repo", &hub).unwrap();
    hub.state().requests.clear();
    assert_ne!(home.pull("org/repo:q4_0", &hub).unwrap(), path);
    fs::remove_file(home.path(&in_snapshot("model-1.safetensors"))).unwrap();
    assert_may_mend(home.resolve_offline("org/repo:F16"), "not wholly in the cache");
    fs::remove_dir_all(home.path(CACHE)).unwrap();
    assert_eq!(home.pull("org/repo", &hub).unwrap(), path);
    assert_eq!(hub.state().requests, []);
}

#[test]
fn a_drafter_is_never_taken_for_the_model_but_can_be_had_for_drafts() {
    let (home, hub) =
        (Home::new(), hub_of(&["oss-MXFP4.gguf", "eagle3-oss-Q8_0.gguf", "eagle3-oss-BF16.gguf"]));
    assert!(home.pull("org/repo", &hub).unwrap().ends_with("oss-MXFP4.gguf"));
    assert_refused(
        home.pull("org/repo:Q8_0", &hub),
        "has no Q8_0 file; put one of these after a colon: MXFP4",
    );
    assert!(home.pull("org/repo:eagle3-oss-BF16.gguf", &hub).unwrap().ends_with("eagle3-oss-BF16.gguf"));
    let for_drafts = "org/repo:Q8_0".parse::<ModelSource>().unwrap().for_drafts();
    let online = environment(&[("HF_ENDPOINT", &hub.endpoint)], home.path(""));
    assert!(for_drafts.resolve_in(&online).unwrap().ends_with("eagle3-oss-Q8_0.gguf"));

    for drafter in ["mtp-g-Q4_0.gguf", "DFlash-g-Q4_0.gguf", "dspark-g-Q4_0.gguf", "MTP/g-Q4_0.gguf"] {
        let hub = hub_of(&["g-MTP-Q4_0.gguf", drafter]);
        assert!(Home::new().pull("org/repo:Q4_0", &hub).unwrap().ends_with("g-MTP-Q4_0.gguf"), "{drafter}");
    }
}

#[test]
fn a_busy_hub_is_asked_again_at_every_step() {
    let (home, hub) = (Home::new(), hub_of(&["m.gguf"]));
    hub.state().troubles = ["", "429 Slow down", "", "503 Busy", "", "502 Lost", "", "429 Slow down"].into();
    home.pull("org/repo", &hub).unwrap();
    assert!(hub.state().troubles.is_empty());

    hub.state().troubles = ["hang up", "", "hang up", ""].into();
    Home::new().pull("org/repo", &hub).unwrap();
    assert!(hub.state().troubles.is_empty());

    hub.state().requests.clear();
    hub.state().troubles = vec!["429 Slow down\r\nretry-after: 3600"];
    assert_may_mend(Home::new().pull("org/repo", &hub), "429");
    assert_eq!(hub.state().requests.len(), 1, "it was not asked before the time that it gave");
}

#[test]
fn the_wait_is_the_one_that_the_headers_give() {
    for (name, value, seconds) in [
        ("ratelimit", r#""resolvers";r=0;t=281"#, Some(281)),
        ("ratelimit", r#""api";r=7;t=200, "resolvers"; r=0; t=3"#, Some(3)),
        ("ratelimit", r#""api";r=7;t=200"#, None),
        ("retry-after", "12", Some(12)),
    ] {
        let headers =
            [(ureq::http::HeaderName::from_static(name), value.parse().unwrap())].into_iter().collect();
        assert_eq!(super::retry::asked_wait(&headers).map(|wait| wait.as_secs()), seconds, "{value}");
    }
}
