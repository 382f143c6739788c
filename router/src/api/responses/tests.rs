use numaserve_protocol::{FinishReason, Piece};

use super::events::ResponseWriter;
use super::*;
use crate::api::chat::LEFT_OUT;
use crate::api::intake::Parsed;
use crate::api::opaque_reasoning::encode_reasoning;
use crate::api::testing::{assert_names, body, busy_tokens, chat, events, outline, read_body};

fn read(store: &Arc<Store>, fields: Value) -> Result<(Parsed, ResponseWriter), ApiError> {
    Ok(read_body(&body(json!({"input": "hi"}), fields), |fields| {
        request::read(fields, TenantStore::new(store, 0), 0)
    })?
    .1)
}

fn writer(store: &Arc<Store>) -> ResponseWriter {
    let tools = json!([{"type": "namespace", "name": "ns", "tools": [{"type": "function", "name": "g"}]}]);
    let fields = json!({"tools": tools, "instructions": "once", "include": ["reasoning.encrypted_content"]});
    read(store, fields).unwrap().1
}

#[test]
fn what_codex_sends_becomes_the_same_chat() {
    let schema = json!({"type": "object", "properties": {"x": {"type": "integer"}}});
    let request = json!({
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "id": "m", "role": "developer",
             "content": [{"type": "input_text", "text": "Go"}]},
            {"role": "user", "content": "hi"},
            {"type": "web_search_call", "action": {}},
            {"type": "reasoning", "summary": [], "content": null, "encrypted_content": encode_reasoning("Hm")},
            {"role": "assistant", "content": [{"type": "output_text", "text": "On it", "annotations": []}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "namespace": "ns", "name": "g", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "2"}]},
        ],
        "tools": [
            {"type": "web_search", "external_web_access": false},
            {"type": "function", "name": "f", "strict": true, "parameters": schema},
            {"type": "namespace", "name": "ns", "description": "N", "tools": [
                {"type": "function", "name": "g", "description": "G"},
            ]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "required",
                        "tools": [{"type": "function", "name": "f"}]},
        "parallel_tool_calls": false, "reasoning": {"effort": "max", "summary": "auto"}, "store": false,
        "text": {"format": {"type": "json_schema", "name": "n", "strict": true, "schema": schema}},
        "max_output_tokens": 9, "temperature": 0.5, "prompt_cache_key": "k", "client_metadata": {},
    });
    let call = |id, name| json!({"id": id, "function": {"name": name, "arguments": "{}"}});
    let expected = chat(json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "Go"},
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": format!("{LEFT_OUT}\nOn it"), "reasoning": "Hm",
             "tool_calls": [call("a", "f"), call("b", "ns.g")]},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
            {"role": "tool", "tool_call_id": "b", "content": "2"},
        ],
        "tools": [
            {"function": {"name": "f", "strict": true, "parameters": schema}},
            {"function": {"name": "ns.g", "description": "G\n\nAbout all `ns` tools: N"}},
        ],
        "tool_choice": {"allowed_tools": {"mode": "required", "tools": [{"function": {"name": "f"}}]}},
        "parallel_tool_calls": false, "reasoning_effort": "xhigh", "max_tokens": 9, "temperature": 0.5,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": true}},
    }));
    assert_eq!(read(&Arc::default(), request).unwrap().0.request, expected);
}

#[test]
fn a_refusal_names_the_field_that_the_client_sent() {
    let image = json!({"type": "input_image", "image_url": "https://example.invalid/a.png"});
    let namespace = json!({"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "a b"}]});
    for (fields, param) in [
        (json!({"input": []}), "input"),
        (json!({"input": [{"type": "web_search_call"}]}), "input[0].type"),
        (
            json!({"input": [{"role": "user", "content": [image]}], "instructions": "a"}),
            "input[0].content[0]",
        ),
        (
            json!({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
            "tool_choice.type",
        ),
        (json!({"tools": [{"type": "function", "name": "f"}, namespace]}), "tools[1].tools[0].name"),
        (json!({"tool_choice": {"type": "function", "name": "absent"}}), "tool_choice"),
        (json!({"text": {"format": {"type": "yaml"}}}), "text.format.type"),
        (json!({"reasoning": {"effort": "much"}}), "reasoning.effort"),
        (json!({"max_output_tokens": 0}), "max_output_tokens"),
        (json!({"previous_response_id": "resp_0"}), "previous_response_id"),
        (json!({"background": true}), "background"),
        (json!({"n": 2}), "n"),
    ] {
        assert_names(&read(&Arc::default(), fields).err().expect(param), param);
    }
}

#[test]
fn each_item_is_added_filled_and_done_before_the_next() {
    let events = events(writer(&Arc::default()), &busy_tokens(), Ok(FinishReason::ToolCalls));
    assert_eq!(
        outline(&events, "output_index"),
        "created in_progress \
         output_item.added@0 content_part.added@0 reasoning_text.delta@0 reasoning_text.delta@0 \
         reasoning_text.done@0 content_part.done@0 output_item.done@0 \
         output_item.added@1 content_part.added@1 output_text.delta@1 \
         output_text.done@1 content_part.done@1 output_item.done@1 \
         output_item.added@2 function_call_arguments.delta@2 function_call_arguments.delta@2 \
         function_call_arguments.done@2 output_item.done@2 \
         output_item.added@3 function_call_arguments.delta@3 function_call_arguments.done@3 \
         output_item.done@3 completed"
    );
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!(*output, Value::from_iter(done.map(|event| event["item"].clone())));
    assert_eq!(
        (&output[0]["encrypted_content"], &output[2]["arguments"]),
        (&json!(encode_reasoning("Hm")), &json!("{\"x\":1}"))
    );
    assert_eq!((&output[3]["namespace"], &output[3]["name"]), (&json!("ns"), &json!("g")));
}

#[test]
fn a_cut_reply_is_incomplete_and_goes_on_without_its_half_call_or_its_instructions() {
    let store = Arc::default();
    let events = events(writer(&store), &busy_tokens()[..3], Ok(FinishReason::Length));
    let last = events.last().unwrap();
    let statuses = last["response"]["output"].as_array().unwrap().iter().map(|item| item["status"].clone());
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(Value::from_iter(statuses), json!(["completed", "completed"]));
    let ending = "output_item.added function_call_arguments.delta incomplete";
    assert!(outline(&events, "").ends_with(ending), "the call is left open");
    let hi = json!({"role": "user", "content": "hi"});
    assert_eq!(
        read(&store, json!({"previous_response_id": "resp_1"})).unwrap().0.request,
        chat(json!({"messages": [hi, {"role": "assistant", "content": "On it", "reasoning": "Hm"}, hi]}))
    );
}

#[test]
fn a_failure_ends_the_stream_as_failed_and_is_not_stored() {
    let store = Arc::default();
    let events = events(writer(&store), &busy_tokens()[..1], Err(ApiError::worker_failed()));
    let [.., error, failed] = &events[..] else { panic!("too few events") };
    assert!(outline(&events, "").ends_with("reasoning_text.delta error failed"));
    assert!(error["code"] == "replica_failed" && error["error"]["code"] == "replica_failed");
    assert!(
        failed["response"]["status"] == "failed" && failed["response"]["error"]["code"] == "server_error"
    );
    assert!(TenantStore::new(&store, 0).get("resp_1").is_none());
}

#[test]
fn an_empty_reply_still_has_a_message() {
    let events = events(writer(&Arc::default()), &[], Ok(FinishReason::Stop));
    assert_eq!(events.last().unwrap()["response"]["output"][0]["content"][0]["text"], "");
}

#[test]
fn a_whole_call_just_before_the_limit_is_complete() {
    let events = events(writer(&Arc::default()), &busy_tokens(), Ok(FinishReason::Length));
    assert!(outline(&events, "").ends_with("function_call_arguments.done output_item.done incomplete"));
    assert_eq!(events.last().unwrap()["response"]["output"][3]["status"], "completed");
}

#[test]
fn a_reference_stands_for_its_stored_item_and_for_a_note_once_that_is_gone() {
    let store = Arc::default();
    let events = events(writer(&store), &busy_tokens(), Ok(FinishReason::ToolCalls));
    let items = events.last().unwrap()["response"]["output"].as_array().unwrap();
    let references =
        Vec::from_iter(items.iter().map(|item| json!({"type": "item_reference", "id": item["id"]})));
    let request = |store, input: &[Value]| read(store, json!({"input": input})).unwrap().0.request;
    assert_eq!(request(&store, &references), request(&store, items));
    assert!(request(&Arc::default(), &references).chat().unwrap().messages[0].content.contains("left out"));
}

#[test]
fn grammars_past_a_limit_or_of_an_unknown_syntax_are_refused() {
    for (count, syntax, bytes, param) in [
        (17, "lark", 1, "tools"),
        (1, "regex", 17 << 10, "tools[0].format.definition"),
        (1, "gbnf", 1, "tools[0].format.syntax"),
    ] {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": "a".repeat(bytes)});
        let tools = Vec::from_iter(
            (0..count).map(|at| json!({"type": "custom", "name": format!("t{at}"), "format": format})),
        );
        let refusal = read(&Arc::default(), json!({"tools": tools, "input": "q"})).err().unwrap();
        assert_eq!(refusal.detail.param.as_deref(), Some(param));
    }
}

#[test]
fn a_custom_tool_is_a_function_of_one_text_to_the_model_and_free_text_to_the_client() {
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: PATCH"});
    let input = json!([
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "one\n"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
    ]);
    let fields = json!({"tools": [{"type": "custom", "name": "patch", "format": format}], "input": input});
    let (parsed, writer) = read(&Arc::default(), fields).unwrap();
    let chat = parsed.request.chat().unwrap();
    assert_eq!(chat.messages[0].tool_calls[0].function.arguments, r#"{"input":"one\n"}"#);
    assert!(chat.options.tools[0].function.description.ends_with("start: PATCH"));
    assert_eq!(json!(chat.options.text_grammars), json!({"patch": {"lark": "start: PATCH"}}));

    let start = Piece::CallStart { call: 0, id: "b".into(), name: "patch".into() };
    let tokens = [vec![start, Piece::Arguments { call: 0, text: r#"{"input": "two\n"}"#.into() }]];
    let events = events(writer, &tokens, Ok(FinishReason::ToolCalls));
    let middle =
        "output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done";
    assert_eq!(outline(&events, ""), format!("created in_progress {middle} completed"));
    assert!(events[5]["item"]["type"] == "custom_tool_call" && events[5]["item"]["input"] == "two\n");
}
