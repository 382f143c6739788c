use super::*;

const HELLO: &str = r#"{"messages": [{"role": "user", "content": "héllo"}], "expected_text": "Hi"}"#;

fn read(bytes: &[u8]) -> Result<Vec<Case>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read_file(file.path()).map_err(|error| error.to_string())
}

fn calls(calls: Value) -> Vec<(String, String)> {
    from_value::<Vec<(String, Value)>>(calls)
        .unwrap()
        .into_iter()
        .map(|(name, all)| (name, all.to_string()))
        .collect()
}

#[test]
fn the_built_in_cases_expect_only_what_their_tools_take() {
    let cases = read_cases(&[], None).unwrap();
    assert!(cases.len() >= 60);
    let first: Vec<_> = cases[..5].iter().map(|case| case.category.as_str()).collect();
    assert_eq!(first, ["choice", "no_call", "parallel", "several_turns", "single"]);
    for Case { category, request, expected } in &cases {
        let expected = expected.calls.as_ref().unwrap();
        assert_eq!(expected.len() > 1, category == "parallel");
        for Call { name, arguments } in expected {
            let mut tools = request["tools"].as_array().unwrap().iter().map(|tool| &tool["function"]);
            let schema = &tools.find(|tool| tool["name"] == **name).unwrap()["parameters"];
            assert!(arguments.keys().all(|key| schema["properties"].get(key).is_some()), "{name}");
            let mut required = schema["required"].as_array().unwrap().iter();
            assert!(required.all(|key| arguments.contains_key(key.as_str().unwrap())), "{name}");
        }
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = read(format!("{HELLO}\n{HELLO}").as_bytes()).unwrap();
    let windows = format!("\u{feff}{HELLO}\r\n\r\n  {HELLO}\r\n");
    let utf_16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!((read(windows.as_bytes()).unwrap(), read(&utf_16).unwrap()), (clean.clone(), clean));
}

#[test]
fn a_bad_line_is_refused_with_its_number() {
    for (bad, cause) in [
        (&b"{\"messages\": ["[..], "one JSON object"),
        (b"[1]", "one JSON object"),
        (b"{\"prompt\": \"hi\"}", "needs `messages`"),
        (b"{\"messages\": [{\"role\": \"user\"}], \"expected_call\": []}", "unknown field `expected_call`"),
        (b"{\"messages\": [{\"role\": \"user\"}], \"expected_calls\": [{\"name\": \"f\"}]}", "`arguments`"),
        (b"{\"messages\": [{\"role\": \"caf\xe9\"}]}", "not UTF-8"),
    ] {
        let error = read(&[HELLO.as_bytes(), b"\n\n", bad].concat()).unwrap_err();
        assert!(error.contains(":3: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn calls_are_scored_by_structure_in_any_order() {
    let any = json!({"name": "f", "arguments": {"a": {"one_of": [1, 2]}, "b": {"one_of": ["X", null]}}});
    let expected = json!([any, {"name": "f", "arguments": {"a": 1}}]);
    let expected = Expected { calls: from_value(expected).unwrap(), ..Expected::default() };
    let is_met = |found| expected.is_met("", &calls(found)).unwrap();
    assert!(is_met(json!([["f", {"a": 1.0}], ["f", {"a": 2, "b": " x"}]])));
    assert!(!is_met(json!([["f", {"a": 1}]])), "a call is missing");
    assert!(!is_met(json!([["f", {"a": 2}], ["f", {"a": 2}]])), "both suit only the first");
    assert!(!is_met(json!([["f", {"a": 1}], ["f", {"a": "2"}]])), "a string is no number");
    assert!(!is_met(json!([["f", {"a": 1}], ["f", {"a": 2, "c": 0}]])), "an argument is made up");
    assert_eq!(Expected::default().is_met("anything", &[]), None);
}

#[test]
fn an_expected_call_that_its_tool_rules_out_is_refused() {
    let case = |name, arguments: Value| {
        let properties = json!({"days": {"type": "integer"}, "zip": {"type": "string"}});
        let line = json!({
            "messages": [{"role": "user", "content": "Go"}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}],
            "expected_calls": [{"name": name, "arguments": arguments}],
        });
        Case::of(from_value(line).unwrap(), "all")
    };
    assert!(case("f", json!({"days": {"one_of": ["2", 2, null]}, "zip": "0150"})).is_ok());
    assert!(case("F", json!({})).unwrap_err().contains("`F`, which is not in `tools`"));
    assert!(case("f", json!({"days": "2"})).unwrap_err().contains("`days` as the type integer"));
    assert!(case("f", json!({"zip": {"one_of": [150]}})).unwrap_err().contains("`zip` as the type string"));
}

#[test]
fn an_accent_saved_apart_is_the_same_letter() {
    let call = json!([{"name": "f", "arguments": {"a": "CAFE\u{301}"}}]);
    let text = Some("cafe\u{301}".into());
    let expected = Expected { calls: from_value(call).unwrap(), text, ..Expected::default() };
    let is_met = |text, argument| expected.is_met(text, &calls(json!([["f", {"a": argument}]]))).unwrap();
    assert!(is_met("A café.", "café"));
    assert!(!is_met("A cafe.", "café") && !is_met("A café.", "cafe"));
}

#[test]
fn the_leaderboards_files_are_read_with_their_answers() {
    let folder = tempfile::tempdir().unwrap();
    let parameters =
        json!({"type": "dict", "properties": {"to": {"type": "tuple", "items": {"type": "float"}}}});
    let function = json!([{"name": "map.move", "description": "Moves.", "parameters": parameters}]);
    let question =
        |id| json!({"id": id, "question": [[{"role": "user", "content": "Go"}]], "function": function});
    let path = folder.path().join("cases.json");
    std::fs::write(&path, format!("{}\n{}", question("simple_7"), question("irrelevance_1"))).unwrap();
    assert!(read_file(&path).unwrap_err().to_string().contains("no answer for `simple_7`"));

    let truth = json!([{"map.move": {"to": [[1.5, 2.0]], "by": ["on foot", ""]}}]);
    std::fs::create_dir(folder.path().join("possible_answer")).unwrap();
    let answer = json!({"id": "simple_7", "ground_truth": truth}).to_string();
    std::fs::write(folder.path().join("possible_answer/cases.json"), answer).unwrap();
    let [simple, irrelevant] = &read_file(&path).unwrap()[..] else { panic!("there are two") };
    let to = &simple.request["tools"][0]["function"]["parameters"]["properties"]["to"];
    assert_eq!(
        (simple.category.as_str(), to),
        ("simple", &json!({"type": "array", "items": {"type": "number"}}))
    );
    for (arguments, is_right) in [
        (json!({"to": [1.5, 2]}), true),
        (json!({"to": [1.5, 2], "by": "On-foot"}), true),
        (json!({}), false),
    ] {
        let found = calls(json!([["map_move", arguments]]));
        assert_eq!(
            [simple, irrelevant].map(|case| case.expected.is_met("", &found)),
            [Some(is_right), Some(false)]
        );
    }
}
