//! A validated request, in the shape that OpenAI-compatible runtimes read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ChatOptions, Message};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    #[serde(flatten)]
    pub prompt: Prompt,
    #[serde(flatten)]
    pub sampling: Sampling,
    #[serde(flatten)]
    pub chat: ChatOptions,
    /// How many answers to give, if not one.
    pub n: Option<usize>,
    /// With it, each token comes with its log-probability and this many of the likeliest.
    pub top_logprobs: Option<usize>,
    /// The end of the context is always a limit too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// The prompt as [`crate::Prepared`] gave it, so that generating never waits behind others' prompts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenized: Option<TokenizedPrompt>,
    /// Only requests of one scope reuse each other's prompts.
    pub cache_scope: String,
    #[serde(default)]
    pub images: Images,
}

/// The images of a chat. Each one's [place](Self::place) stands in a message's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Images {
    /// No client can guess it, and it is in letters and digits, which no template escapes.
    pub mark: String,
    /// In base64.
    pub files: Vec<String>,
}

pub enum Part<'a> {
    Text(&'a str),
    Image(usize),
}

impl Images {
    pub fn place(&self, index: usize) -> String {
        format!("{0}{index}{0}", self.mark)
    }

    pub fn parts<'a>(&self, text: &'a str) -> Vec<Part<'a>> {
        let part = |(at, piece): (usize, &'a str)| match piece.parse() {
            Ok(index) if at % 2 == 1 && index < self.files.len() => Part::Image(index),
            _ => Part::Text(piece),
        };
        if self.files.is_empty() {
            vec![Part::Text(text)]
        } else {
            text.split(&self.mark).enumerate().map(part).collect()
        }
    }
}

impl Generation {
    /// With every option left out.
    pub fn of(prompt: Prompt) -> Self {
        Self {
            prompt,
            sampling: Sampling::default(),
            chat: ChatOptions::default(),
            n: None,
            top_logprobs: None,
            max_tokens: None,
            stop: Vec::new(),
            tokenized: None,
            cache_scope: String::new(),
            images: Images::default(),
        }
    }

    pub fn choices(&self) -> usize {
        self.n.unwrap_or(1)
    }

    /// How many tokens each answer may have.
    pub fn most_output(&self, prompt: &TokenizedPrompt, context: usize) -> usize {
        self.max_tokens.unwrap_or(usize::MAX).min(context.saturating_sub(prompt.tokens.len()))
    }
}

/// With the lengths at which later prompts are likely to depart from this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenizedPrompt {
    /// Each position that an image takes holds the complement of its index, which is below zero.
    pub tokens: Vec<i32>,
    /// Where other conversations will: after the system prompt. Zero if there is none.
    pub opening: usize,
    /// Where this conversation's next turn may. For an encoder, where each input ends.
    pub turns: Vec<usize>,
    /// How an encoder's inputs were read, if they were ids.
    pub token_ids: Option<TokenIds>,
}

/// Whose vocabulary a client's token ids are in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenIds {
    /// That of OpenAI's embedding models.
    Cl100k,
    Model,
}

impl TokenIds {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cl100k => "cl100k",
            Self::Model => "model",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Prompt {
    #[serde(rename = "messages")]
    Chat(Vec<Message>),
    #[serde(rename = "prompt")]
    Raw(Text),
    /// Answered with a vector for each.
    #[serde(rename = "input")]
    Embed(Vec<Text>),
    /// Answered with a vector of one score for each document.
    #[serde(rename = "rerank")]
    Rerank { query: String, documents: Vec<String> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Text {
    String(String),
    Tokens(Vec<i32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Conversion {
    Tokenize { content: String, add_special: bool, parse_special: bool, with_pieces: bool },
    Detokenize { tokens: Vec<i32> },
}

/// What is absent comes from the model's file, or else is llama.cpp's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// Zero keeps every token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<i64>,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// By token id, in decimal.
    pub logit_bias: BTreeMap<String, f32>,
    pub ignore_eos: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_is_an_openai_request_on_the_wire() {
        let generation = Generation {
            sampling: Sampling {
                temperature: Some(0.5),
                logit_bias: [("7".into(), 2.0)].into(),
                ..Sampling::default()
            },
            stop: vec!["\n".into()],
            ..Generation::of(Prompt::Chat(vec![Message::new(crate::Role::User, "hi")]))
        };
        let wire = serde_json::to_value(&generation).unwrap();
        assert_eq!(wire["messages"], serde_json::json!([{"role": "user", "content": "hi"}]));
        assert_eq!((wire["temperature"].as_f64(), wire.get("top_p")), (Some(0.5), None));
        assert_eq!(serde_json::from_value::<Generation>(wire).unwrap(), generation);
    }
}
