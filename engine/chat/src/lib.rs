//! The text on both sides of a model: a conversation as its tokens, and its reply as reasoning, text and calls.
//!
//! It uses a model's vocabulary and template, and never computes with it.

#![forbid(unsafe_code)]

mod format;
mod grammar;
mod prompt;
mod schema;
#[cfg(test)]
mod testing;
mod text;

pub use format::{ChatFormat, Ending, KEPT_SYNTAX_BYTES, ReplyReader, ReplySpec, Syntax, with_schema_shown};
pub use grammar::{Constraint, Vocabulary};
pub use prompt::{FittedImage, PlacedImage, Prompt, PromptReader, image_refused};
pub use text::TextStream;
