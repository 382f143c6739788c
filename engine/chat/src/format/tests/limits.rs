//! What a request may ask of a template's reasoning, and of a schema.

use super::*;

#[test]
fn a_request_overrides_its_models_reasoning_and_what_cannot_be_honoured_is_refused() {
    let budget = |template, model: Value, request: Value| {
        let mut format = format(template);
        format.reasoning = typed(model);
        let prompt = format.render(&[Message::new(Role::User, "q")], &typed(request.clone()));
        prompt
            .map(|prompt| (format.thinking(&typed(request)).unwrap().budget, prompt))
            .map_err(|error| error.param.unwrap())
    };
    let (off, effort) = (
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        |name: &str| json!({"reasoning_effort": name}),
    );
    for (model, request, expected) in [
        (json!({}), json!({}), None),
        (off.clone(), json!({}), Some(0)),
        (off.clone(), effort("low"), Some(512)),
        (effort("none"), json!({"chat_template_kwargs": {"enable_thinking": true}}), None),
        (json!({"reasoning_budget": 9}), effort("none"), Some(0)),
        (json!({}), json!({"reasoning_effort": "high", "reasoning_budget": 9}), Some(9)),
    ] {
        let (budget, prompt) = budget(QWEN_3_5, model, request).unwrap();
        assert_eq!((budget, prompt.ends_with("</think>\n\n")), (expected, expected == Some(0)));
    }
    let (limit, prompt) = budget(GPT_OSS, json!({}), effort("low")).unwrap();
    assert!(limit.is_none() && prompt.contains("Reasoning: low"));
    assert_eq!(budget("deepseek-ai-DeepSeek-V4", json!({}), effort("low")).unwrap().0, Some(512));
    assert!(budget(PHI_3_5, json!({}), off).is_ok() && budget(PHI_3_5, json!({}), effort("none")).is_ok());
    assert_eq!(budget(PHI_3_5, json!({}), effort("high")), Err("reasoning_effort".into()));
    for name in ["enable_thinkin_", "thinking", "think", "messages"] {
        let request = json!({"chat_template_kwargs": {name: 1}});
        assert_eq!(budget(QWEN_3, json!({}), request), Err(format!("chat_template_kwargs.{name}")));
    }
    let identity = json!({"chat_template_kwargs": {"model_identity": "You are Bo."}});
    assert!(budget(GPT_OSS, json!({}), identity).unwrap().1.contains("You are Bo."));
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named_for_a_strict_tool_and_passed_over_for_another() {
    let formats = [QWEN_3_5, GEMMA_4, PHI_3_5].map(format);
    for (keyword, schema) in [
        ("pattern", json!({"type": "string", "pattern": "^(?=.*a)b$"})),
        ("format", json!({"type": "string", "format": "credit-card"})),
        ("uniqueItems", json!({"type": "array", "uniqueItems": true})),
        ("not", json!({"not": {"const": 1}})),
        ("maxLength", json!({"type": "string", "maxLength": 1u64 << 53})),
        ("oneOf", json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})),
        (
            "oneOf",
            json!({"oneOf": [
                {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]},
                {"type": "object", "properties": {"b": {"const": 1}}},
            ]}),
        ),
        ("$ref", json!({"$ref": "#/$defs/absent"})),
        ("$ref", json!({"$ref": "other.json"})),
        ("$ref", json!({"$ref": "#"})),
        ("$ref", json!({"anyOf": [{"$ref": "#/properties/odd"}]})),
        ("$ref", json!({"type": "array", "minItems": 1, "items": {"$ref": "#/properties/odd"}})),
    ] {
        for format in &formats {
            let mut tool = tool("lookup", json!({"odd": schema, "plain": {"enum": [1]}}), &["odd", "plain"]);
            let syntax = |tool: &Value| {
                Syntax::new(
                    format,
                    &[Message::new(Role::User, "q")],
                    &typed(json!({"tools": [tool], "tool_choice": "required"})),
                )
            };
            let message = syntax(&tool).err().unwrap().message;
            assert!(
                ["`lookup`", &format!("`{keyword}`"), "#/properties/odd"]
                    .iter()
                    .all(|part| message.contains(part)),
                "{message}"
            );
            tool["function"]["strict"] = false.into();
            let syntax = syntax(&tool).unwrap();
            let text = random_reply(&syntax, 1);
            let arguments = read(&syntax, [&*text]).2.remove(0).1;
            assert!(
                arguments.replace([' ', '\n', '\t'], "").contains("\"plain\":1"),
                "{keyword}: {arguments}"
            );
        }
    }
}

#[test]
fn a_reply_cannot_nest_deeper_than_a_request_may() {
    let syntax = syntax(&format(PHI_3_5), json!({"tools": [], "json_schema": {}}));
    let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(accepts(&syntax, &nested(60)) && !accepts(&syntax, &nested(61)));
    assert_eq!(read_by_character(&syntax, "42").1, "42");
}

#[test]
fn a_date_is_one_that_the_calendar_has() {
    let format = format(QWEN_3);
    for (kind, valid, invalid) in [
        (
            "date",
            "2024-02-29 2000-02-29 0001-01-01 1999-12-31",
            "2023-02-29 1900-02-29 0000-01-01 0000-02-29",
        ),
        ("date-time", "2024-02-29T23:59:59.5Z", "2023-02-29T00:00:00Z 2024-01-01t00:00:00Z"),
        ("time", "00:00:59+01:00", "23:59:60Z 00:00:00z"),
    ] {
        let schema = json!({"type": "string", "format": kind});
        let syntax = syntax(&format, json!({"tools": [], "json_schema": schema, "reasoning_effort": "none"}));
        let is_accepted = |text: &str| accepts(&syntax, &format!("\"{text}\""));
        assert!(valid.split(' ').all(is_accepted) && !invalid.split(' ').any(is_accepted), "{kind}");
    }
}

#[test]
fn a_recursive_schema_with_a_way_out_is_enforced() {
    let link = |to: &str| json!({"type": "object", "required": ["next"], "properties": {"next": {"$ref": format!("#/$defs/{to}")}}});
    let schema = json!({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [link("b"), {"type": "null"}]}, "b": link("a")}});
    let syntax =
        syntax(&format(QWEN_3), json!({"tools": [], "json_schema": schema, "reasoning_effort": "none"}));
    assert!(accepts(&syntax, r#"{"next": {"next": null}}"#) && !accepts(&syntax, r#"{"next": null}"#));
}

#[test]
fn a_template_gets_the_nearest_effort_that_it_takes() {
    let raising = |levels: &str| {
        format!(
            "{{% if reasoning_effort is defined and reasoning_effort not in {levels} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{{{ reasoning_effort }}}}"
        )
    };
    for (logic, expected) in [
        (raising("['xhigh', 'medium', 'low']"), "low low low medium xhigh xhigh"),
        (raising("['none', 'high']"), "none high high high high high"),
        ("{{ reasoning_effort }}".into(), "low low low medium high high"),
        (
            "{{ 'utmost' if reasoning_effort == 'max' else 'usual' }}".into(),
            "usual usual usual usual usual utmost",
        ),
        (
            "{{ 'utmost' if reasoning_effort == 'max' else reasoning_effort }}".into(),
            "low low low medium high utmost",
        ),
    ] {
        let template =
            Some(format!("{logic}|{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}"));
        let format = ChatFormat::new(&SMALL, &ChatSpec { template, ..ChatSpec::default() }).unwrap();
        let given = ["none", "minimal", "low", "medium", "high", "xhigh"].map(|effort| {
            let prompt =
                format.render(&[Message::new(Role::User, "q")], &typed(json!({"reasoning_effort": effort})));
            prompt.unwrap().replace("|q", "")
        });
        assert_eq!(given.join(" "), expected, "{logic}");
    }
}
