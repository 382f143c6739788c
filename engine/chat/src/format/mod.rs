//! How a model is told a conversation with tools, and how its reply is read.

mod efforts;
mod generic;
mod history;
mod native;
mod probe;
mod reader;
mod reasoning;
mod syntax;
mod syntax_cache;
mod template;

use std::sync::Arc;

use numaserve_llama::{ChatTemplate, Model};
use numaserve_protocol::{ChatOptions, ChatSpec, ErrorDetail, Message, Reasoning, Tool, ToolChoice};

use efforts::Efforts;
pub(crate) use history::abridged;
pub use history::with_schema_shown;
use probe::Abilities;
pub use reader::{Ending, ReplyReader};
use reasoning::Thinking;
pub use syntax::Syntax;
use syntax_cache::SyntaxCache;
pub use syntax_cache::{KEPT_SYNTAX_BYTES, ReplySpec};
pub(crate) use template::MOST_RENDERING_TIME;
use template::{Applied, Inputs, NotApplied};

pub struct ChatFormat {
    /// A model with a broken template still serves raw completions.
    template: Result<ChatTemplate, String>,
    abilities: Abilities,
    efforts: Efforts,
    reasoning: Reasoning,
    syntaxes: SyntaxCache,
}

/// What an external runtime, which applies the template itself, must be told.
pub struct RuntimeThinking {
    pub variables: crate::schema::Object,
    /// The request's budget is not the model's.
    pub has_own_budget: bool,
}

impl ChatFormat {
    /// The error is about `spec`.
    pub fn new(model: &Model, spec: &ChatSpec) -> Result<Self, String> {
        let template = ChatTemplate::of(model, spec.template.as_deref()).map_err(|error| error.to_string());
        if let (Err(error), Some(_)) = (&template, &spec.template) {
            return Err(format!("the `chat_template_file` cannot be read: {error}"));
        }
        let abilities = template.as_ref().map(Abilities::of).unwrap_or_default();
        let efforts = template.as_ref().map(Efforts::of).unwrap_or_default();
        let mut format = Self {
            template,
            abilities,
            efforts,
            reasoning: Reasoning::default(),
            syntaxes: SyntaxCache::default(),
        };
        if abilities.native_calls.is_some() && !probe::calls_survive(&format) {
            format.abilities.native_calls = None;
        }
        format.reasoning = spec.reasoning.clone();
        format
            .thinking(&ChatOptions::default())
            .map_err(|error| format!("in the config, {}", error.message))?;
        Ok(format)
    }

    pub fn tool_mode(&self) -> &'static str {
        match (&self.template, self.abilities.native_calls) {
            (Err(_), _) => "none",
            (_, Some(_)) => "native",
            (_, None) => "generic",
        }
    }

    pub fn reasons(&self) -> bool {
        self.abilities.thinks
    }

    pub(crate) fn source(&self) -> &str {
        self.template.as_ref().map_or("", ChatTemplate::source)
    }

    /// Up to where the assistant's reply begins.
    pub(crate) fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String, ErrorDetail> {
        let Abilities { native_calls, shows_tools, .. } = self.abilities;
        let is_hidden = native_calls.is_none() && options.tool_choice == ToolChoice::None;
        let tools = if is_hidden { &[][..] } else { &options.tools };
        let messages = self.adapt(&with_schema_shown(messages, options), tools);
        let thinking = self.thinking(options)?;
        let inputs = Inputs {
            may_think: thinking.is_on(),
            variables: Some(&thinking.variables),
            wants_only_prompt: true,
            ..Inputs::new(&messages, if shows_tools { tools } else { &[] })
        };
        Ok(self.apply(inputs)?.prompt)
    }

    pub fn syntax(&self, spec: &ReplySpec) -> Result<Arc<Syntax>, ErrorDetail> {
        self.syntaxes.get_or_build(spec, || Syntax::new(self, &spec.skeleton, &spec.options))
    }

    pub fn for_runtime(&self, options: &ChatOptions) -> Result<RuntimeThinking, ErrorDetail> {
        let Thinking { budget, mut variables } = self.thinking(options)?;
        variables.insert("enable_thinking".into(), (budget != Some(0)).into());
        let has_own_budget =
            self.abilities.thinks && budget != Some(0) && budget != self.reasoning.reasoning_budget;
        Ok(RuntimeThinking { variables, has_own_budget })
    }

    pub fn adapt(&self, messages: &[Message], tools: &[Tool]) -> Vec<Message> {
        let messages = history::adapt(messages, &self.abilities);
        match self.abilities.native_calls {
            Some(_) => messages,
            None => generic::adapt(messages, tools, &self.abilities, self.source()),
        }
    }

    fn thinking(&self, options: &ChatOptions) -> Result<Thinking, ErrorDetail> {
        Thinking::of(&options.reasoning, &self.reasoning, self.abilities.thinks, &self.efforts, self.source())
    }

    fn apply(&self, inputs: Inputs) -> Result<Applied, ErrorDetail> {
        let refused = |message| ErrorDetail::invalid(message).with_param("messages");
        let template = self.template.as_ref().map_err(|error| {
            refused(format!("the model's chat template cannot be read ({error}); use /v1/completions"))
        })?;
        template::apply(template, inputs).map_err(|failure| match failure {
            NotApplied::Refused(error) => {
                refused(format!("the model's chat template refused the messages: {:.1000}", error.to_string()))
            }
            // With the code that makes an agent compact its conversation.
            NotApplied::TooSlow => refused(format!(
                "the model's chat template takes over the limit of {MOST_RENDERING_TIME:?} to render the messages; \
                 send fewer"
            ))
            .with_code("context_length_exceeded"),
        })
    }
}

#[cfg(test)]
mod tests;
