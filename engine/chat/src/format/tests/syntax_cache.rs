//! When a request's schemas are compiled, and when an earlier syntax serves.

use super::*;

#[test]
fn a_job_and_an_agents_later_rounds_get_the_syntax_that_was_built_first() {
    let (format, options) = (format(QWEN_3_5), options(json!({})));
    let spec = |rounds, scope| ReplySpec::new(&long_conversation(2, rounds), &options, scope);
    let first = format.syntax(&spec(5, "a")).unwrap();
    let is_reused = |spec: ReplySpec| Arc::ptr_eq(&first, &format.syntax(&spec).unwrap());
    assert!(is_reused(typed(json!(spec(5, "a")))) && is_reused(spec(6, "a")));
    assert!(!is_reused(spec(5, "b")));
}

#[test]
fn schemas_that_differ_only_in_their_order_have_their_own_syntax() {
    let format = format(PHI_3_5);
    for [first, second] in [["a", "b"], ["b", "a"]] {
        let schema = json!({"properties": {first: {"const": 1}, second: {"const": 1}}, "required": ["a", "b"],
                            "type": "object", "additionalProperties": false});
        let options = typed(json!({"json_schema": schema, "is_schema_strict": true}));
        let syntax = format.syntax(&ReplySpec::new(&long_conversation(0, 0), &options, "")).unwrap();
        assert!(accepts(&syntax, &json!({first: 1, second: 1}).to_string()), "{first} comes first");
    }
}

#[test]
fn the_syntax_that_was_used_longest_ago_makes_room() {
    let format = format(PHI_3_5);
    let syntax = |number: usize| {
        let schema = json!({"description": number.to_string().repeat(KEPT_SYNTAX_BYTES * 2 / 5)});
        let spec = ReplySpec::new(&long_conversation(0, 0), &typed(json!({"json_schema": schema})), "");
        format.syntax(&spec).unwrap()
    };
    let [first, second, _, _] = [1, 2, 1, 3].map(syntax);
    assert!(Arc::ptr_eq(&first, &syntax(1)) && !Arc::ptr_eq(&second, &syntax(2)));
}

#[test]
fn a_result_that_has_a_name_but_no_call_is_still_named_in_the_skeleton() {
    let result = Message { name: Some("get_weather".into()), ..Message::new(Role::Tool, "sunny") };
    assert!(history::skeleton(&[Message::new(Role::User, "q"), result])[1].name.is_some());
}

#[test]
fn a_long_enum_counts_for_much_more_than_its_text() {
    let schema = json!({"enum": Vec::from_iter((0..2000).map(|number| format!("value {number}")))});
    let syntax = syntax(&format(PHI_3_5), json!({"tools": [], "json_schema": schema}));
    assert!(syntax.bytes > 10 * schema.to_string().len(), "{}", syntax.bytes);
}
