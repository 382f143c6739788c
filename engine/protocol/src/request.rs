//! A client's request once it is known to be valid, whichever dialect it came in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::chat::{ChatOptions, Message};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Chat(Box<Chat>, Generation),
    Complete(Text, Generation),
    /// Answered with a vector for each text.
    Embed(Vec<Text>),
    /// Answered with a vector of one score for each document.
    Rerank {
        query: String,
        documents: Vec<String>,
    },
}

impl Request {
    pub fn generation(&self) -> Option<&Generation> {
        match self {
            Self::Chat(_, generation) | Self::Complete(_, generation) => Some(generation),
            Self::Embed(_) | Self::Rerank { .. } => None,
        }
    }

    pub fn chat(&self) -> Option<&Chat> {
        if let Self::Chat(chat, _) = self { Some(chat) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub options: ChatOptions,
    pub images: Images,
}

/// How to write the answers to a chat or a raw prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub sampling: Sampling,
    pub answers: usize,
    /// With it, each token comes with its log-probability and this many of the likeliest.
    pub top_logprobs: Option<usize>,
    /// The end of the context is always a limit too.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
}

impl Default for Generation {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            answers: 1,
            top_logprobs: None,
            max_tokens: None,
            stop: Vec::new(),
        }
    }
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
pub enum Text {
    String(String),
    Tokens(Vec<i32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Conversion {
    Tokenize { content: String, add_special: bool, parse_special: bool, with_pieces: bool },
    Detokenize { tokens: Vec<i32> },
}

/// What is absent comes from the model's file, or else is llama.cpp's default. The names are those of its server.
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
