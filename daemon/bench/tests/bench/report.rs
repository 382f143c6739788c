//! The JSON formats stay readable, and their text says the same. The fixtures' numbers mean nothing.

use numaserve_bench::{Report, Results};
use serde_json::Value;

const VERSION_1: &str = include_str!("../fixtures/report-v1.json");
/// With `choices` and `critical_path_by_threads`, which a report may lack.
const PROFILED: &str = include_str!("../fixtures/report-v1-profiled.json");

/// Whether `new` has all that `old` has. It may have more fields.
fn keeps(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| keeps(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn a_version_1_report_is_written_back_whole() {
    for stored in [VERSION_1, PROFILED] {
        let written = serde_json::from_str::<Report>(stored).unwrap().to_json();
        assert!(
            keeps(&serde_json::from_str(stored).unwrap(), &serde_json::from_str(&written).unwrap()),
            "{written}"
        );
    }
}

#[test]
fn a_report_reads_as_tables() {
    let text = serde_json::from_str::<Report>(VERSION_1).unwrap().to_string();
    let lines: Vec<String> =
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in [
        "barriers 300 for a token decoded after 215, against 700 in llama.cpp's own code",
        "reads 20.0 (19.0-21.0) GB/s",
        "prefill of 512 tokens, each 100 M int8 multiply-adds",
        "peer 1 -rtr * 500.0 (490.0-510.0) 25 (24-26) 2.00 (1.90-2.10)",
        "decode after 512 tokens, each reading 150.0 MB of weights and 50.0 MB of cache",
        "ceiling 100.0 (95.0-105.0)",
        "750.0 75.0% product",
        "peer 1 * 250 0.80",
    ] {
        assert!(lines.iter().any(|line| line == expected), "no `{expected}` in\n{text}");
    }
}

#[test]
fn version_1_results_are_written_back_whole_and_read_as_tables() {
    let path = "tests/fixtures/results-v1.json";
    let results = Results::read(path.as_ref()).unwrap();
    let [old, new] = [std::fs::read_to_string(path).unwrap(), results.to_json()];
    assert!(keeps(&serde_json::from_str(&old).unwrap(), &serde_json::from_str(&new).unwrap()), "{new}");
    let text = results.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("0a1b2c3d 1.50 ±0.25 900 ±50 0 75 4e5f6a7b - - - -"), "{text}");
    assert!(text.contains("4e5f6a7b failed; the model has no prediction heads"), "{text}");
}
