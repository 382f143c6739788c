//! How often a conversation is rendered. It has a process to itself, because the count of steps is the process's.

use std::sync::Arc;

use numaserve_chat::{ChatFormat, PromptReader};
use numaserve_llama::{Model, steps_rendered};
use numaserve_models::ModelSource;
use numaserve_protocol::{Chat, ChatSpec, Message, Role};

/// The template takes this many steps for the marked message, which no probe holds.
const STEPS_A_RENDER: u64 = 10_000;

#[test]
fn a_conversation_is_rendered_once_however_long_it_is() {
    let path = "HuggingFaceTB/SmolLM2-135M-Instruct".parse::<ModelSource>().unwrap().resolve().unwrap();
    let model = Arc::new(Model::load_vocabulary(&path).unwrap());
    let template = format!(
        "{{% for message in messages %}}<{{{{ message.role }}}}>{{{{ message.content }}}}\
         {{% if message.content == 'marked' %}}{{% for _ in range({STEPS_A_RENDER}) %}}{{% endfor %}}{{% endif %}}\
         {{% endfor %}}{{% if add_generation_prompt %}}<assistant>{{% endif %}}"
    );
    let format =
        ChatFormat::new(&model, &ChatSpec { template: Some(template), ..ChatSpec::default() }).unwrap();
    let reader = PromptReader::new(model, format, 8192);
    for length in [9, 401] {
        let message = |at: usize| {
            Message::new([Role::User, Role::Assistant][at % 2], if at == 1 { "marked" } else { "plain" })
        };
        let (chat, before) =
            (Chat { messages: (0..length).map(message).collect(), ..Chat::default() }, steps_rendered());
        reader.read_chat(&chat, "", |_| panic!("there is no image")).unwrap();
        assert_eq!((steps_rendered() - before) / STEPS_A_RENDER, 1, "with {length} messages");
    }
}
