//! A client's request once it is known to be valid, whichever dialect it came in.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::chat::{ChatOptions, Message};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Chat(Box<Chat>, Generation),
    /// Each prompt gets its answers in turn.
    Complete(Vec<Text>, Generation),
    Infill(Infill, Generation),
    /// Answered with a vector for each text.
    Embed {
        inputs: Vec<Text>,
        /// How many of a vector's first values are kept.
        dimensions: Option<usize>,
        /// Whether an input that is too long loses its end. The model's config has the default.
        truncates: Option<bool>,
    },
    /// Answered with a vector of one score for each document.
    Rerank {
        query: String,
        documents: Vec<String>,
        most_document_tokens: Option<usize>,
        truncates: Option<bool>,
    },
}

impl Request {
    pub fn generation(&self) -> Option<&Generation> {
        match self {
            Self::Chat(_, generation) | Self::Complete(_, generation) | Self::Infill(_, generation) => {
                Some(generation)
            }
            Self::Embed { .. } | Self::Rerank { .. } => None,
        }
    }

    pub fn generation_mut(&mut self) -> Option<&mut Generation> {
        match self {
            Self::Chat(_, generation) | Self::Complete(_, generation) | Self::Infill(_, generation) => {
                Some(generation)
            }
            Self::Embed { .. } | Self::Rerank { .. } => None,
        }
    }

    /// For all of its prompts together.
    pub fn answers(&self) -> usize {
        let prompts = if let Self::Complete(prompts, _) = self { prompts.len() } else { 1 };
        self.generation().map_or(0, |generation| prompts * generation.answers)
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
    /// The last message is the assistant's, and the answer goes on from its text.
    pub is_begun: bool,
}

/// Code with a gap in it, which the answer fills.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The names and texts of other files. The first are left out if the context is too short for all.
    pub files: Vec<(String, String)>,
}

/// How to write the answers to a chat or a raw prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub sampling: Sampling,
    /// For each prompt.
    pub answers: usize,
    /// Whether each answer begins with its prompt, and with that prompt's log-probabilities if it has any.
    pub echoes: bool,
    /// With it, each token comes with its log-probability and this many of the likeliest.
    pub top_logprobs: Option<usize>,
    /// The end of the context is always a limit too.
    pub max_tokens: Option<usize>,
    /// The longest answer that the client's key allows.
    pub allowed_tokens: Option<usize>,
    pub stop: Vec<String>,
}

impl Generation {
    /// Every token of such a prompt is computed, whatever the cache holds.
    pub fn scores_prompt(&self) -> bool {
        self.echoes && self.top_logprobs.is_some()
    }
}

impl Default for Generation {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            answers: 1,
            echoes: false,
            top_logprobs: None,
            max_tokens: None,
            allowed_tokens: None,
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

/// What is absent comes from the model's config, its file, or else is llama.cpp's default. The names are those of its server.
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f32>,
    /// By token id, in decimal.
    pub logit_bias: BTreeMap<String, f32>,
    pub ignore_eos: bool,
}

impl Sampling {
    pub fn or(self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            ..self
        }
    }

    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=2.0;
    pub const PROBABILITIES: RangeInclusive<f32> = 0.0..=1.0;
    pub const REPEAT_PENALTIES: RangeInclusive<f32> = 0.1..=10.0;
    /// For frequency and for presence.
    pub const PENALTIES: RangeInclusive<f32> = -2.0..=2.0;
}
