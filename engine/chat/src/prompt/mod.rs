//! Turns a chat or a raw prompt into tokens, or says what is wrong with it.

mod departures;
mod images;
mod infill;
mod masks;

use std::sync::Arc;
use std::time::Instant;

use aho_corasick::{AhoCorasick, MatchKind};
use numaserve_llama::{Model, Token};
use numaserve_protocol::{Chat, ErrorDetail, Message, Part, Text, ToolCall};
use serde::{Deserialize, Serialize};

use crate::format::{ChatFormat, ReplySpec};
pub use images::{FittedImage, PlacedImage, image_refused};
use masks::{Masks, Spellings};

/// Text that is added to a raw prompt can change how its end is tokenized.
const UNSETTLED_TOKENS: usize = 8;

/// With the lengths at which later prompts are likely to depart from this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    /// One for each cell of the context that it takes. Those of an image only [name](FittedImage::cell_names) it.
    pub tokens: Vec<Token>,
    /// In order. Text follows the last.
    pub images: Vec<PlacedImage>,
    /// Where other conversations will: after the system prompt.
    pub opening: Option<usize>,
    /// Where this conversation's next turn may.
    pub turns: Vec<usize>,
}

impl Prompt {
    /// The tokens after its last image.
    pub fn ending(&self) -> &[Token] {
        &self.tokens[self.images.last().map_or(0, |image| image.cells.end)..]
    }

    /// How many tokens come before its first image, if it has one.
    pub fn first_image(&self) -> Option<usize> {
        self.images.first().map(|image| image.cells.start)
    }

    fn open_ended(self) -> Self {
        Self { turns: vec![self.tokens.len().saturating_sub(UNSETTLED_TOKENS)], ..self }
    }
}

pub struct PromptReader {
    pub model: Arc<Model>,
    pub format: ChatFormat,
    spellings: Spellings,
    /// Those of control tokens, and of all others that are cut out of a text before the rest is tokenized.
    special_spellings: AhoCorasick,
    /// In bytes.
    pub longest_token: usize,
    pub context: usize,
}

impl PromptReader {
    pub fn new(model: Arc<Model>, format: ChatFormat, context: usize) -> Self {
        let tokens = || (0..).take(model.vocabulary_size());
        let spelled = |token| {
            Some((token, String::from_utf8(model.piece(token, true)).ok().filter(|piece| !piece.is_empty())?))
        };
        let specials = Vec::from_iter(tokens().filter(|&token| model.is_special(token)).filter_map(spelled));
        let spellings = |is_wanted: &dyn Fn(Token, &str) -> bool| {
            AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(
                    specials.iter().filter(|(token, piece)| is_wanted(*token, piece)).map(|(_, piece)| piece),
                )
                .expect("a vocabulary is far below the automaton's limits")
        };
        let is_tag =
            |piece: &str| piece.len() > 2 && piece.starts_with(['<', '[']) && format.source().contains(piece);
        Self {
            spellings: Spellings {
                controls: spellings(&|token, _| model.is_control(token)),
                markup: spellings(&|token, piece| model.is_control(token) || is_tag(piece)),
            },
            special_spellings: spellings(&|_, _| true),
            longest_token: tokens().map(|token| model.piece(token, true).len()).fold(1, usize::max),
            model,
            format,
            context,
        }
    }

    pub fn spells_control_token(&self, text: &str) -> bool {
        self.spellings.controls.is_match(text)
    }

    pub fn read_raw(&self, text: &Text) -> Result<Prompt, ErrorDetail> {
        let tokens = match text {
            Text::String(text) => {
                self.check_bytes(text.len())?;
                self.check_pieces(&[text])?;
                self.tokenize(text, true, true)?
            }
            Text::Tokens(tokens) => self.known_tokens(tokens)?,
        };
        self.check_length(tokens.len())?;
        Ok(Prompt { tokens, ..Prompt::default() }.open_ended())
    }

    pub fn known_tokens(&self, tokens: &[Token]) -> Result<Vec<Token>, ErrorDetail> {
        let unknown = tokens.iter().find(|&&token| !self.model.has_token(token));
        unknown.map_or_else(|| Ok(tokens.into()), |token| Err(self.unknown_token(&token.to_string())))
    }

    /// `fit` measures the image of an index. An answer that is begun goes on as plain text, and has no [`ReplySpec`].
    pub fn read_chat(
        &self,
        Chat { messages, options, images, is_begun }: &Chat,
        cache_scope: &str,
        fit: impl Fn(usize) -> Result<FittedImage, ErrorDetail>,
    ) -> Result<(Prompt, Option<ReplySpec>), ErrorDetail> {
        let started = Instant::now();
        self.check_bytes(messages.iter().map(|message| self.least_bytes(message)).sum())?;
        let questions = &messages[..messages.len() - usize::from(*is_begun)];
        let reply = ReplySpec::new(questions, options, cache_scope);
        // First, because it holds schemas to their limits.
        self.format.syntax(&reply)?;
        let reply = (!is_begun).then_some(reply);
        let mut masks = Masks::new(&self.spellings);
        let messages = Vec::from_iter(messages.iter().map(|message| masks.hide_in_message(message)));
        let options = masks.hide_in_options(options);
        let render = if *is_begun { ChatFormat::render_begun } else { ChatFormat::render };
        let rendered = render(&self.format, &messages, &options)?;
        self.check_bytes(rendered.len() - masks.bytes_in(&rendered))?;
        let as_typed = masks.reveal(&rendered).map(|pieces| pieces.concat());
        let texts =
            images.parts(as_typed.as_ref().unwrap_or(&rendered)).into_iter().filter_map(|part| match part {
                Part::Text(text) => Some(text),
                Part::Image(_) => None,
            });
        self.check_pieces(&Vec::from_iter(texts))?;
        let fitted = self.fit_images(&rendered, images, fit)?;
        let lay_out = |text: &str, add_start| self.lay_out(images.parts(text), &fitted, add_start, &masks);
        let prompt = lay_out(&rendered, true)?;
        self.check_length(prompt.tokens.len())?;
        if *is_begun {
            return Ok((prompt.open_ended(), reply));
        }
        let departures = departures::find(&self.format, &messages, &options, &rendered, started);
        let opening = departures.opening.and_then(|at| {
            let start = lay_out(&rendered[..at], true).ok()?.tokens;
            Some(start.iter().zip(&prompt.tokens).take_while(|(a, b)| a == b).count())
        });
        let turns = departures.turns.into_iter().filter_map(|at| {
            let after = lay_out(&rendered[at..], false).ok()?.tokens.len();
            prompt.tokens.len().checked_sub(after.max(1))
        });
        Ok((Prompt { opening, turns: turns.collect(), ..prompt }, reply))
    }

    /// A message's size for [`Self::check_bytes`]. Each call and each message takes a token at the least.
    fn least_bytes(&self, Message { content, name, reasoning_content, tool_calls, .. }: &Message) -> usize {
        // The template may leave reasoning out, but each tag in it costs a mask all the same.
        let tags = self.spellings.markup.find_iter(reasoning_content.as_deref().unwrap_or_default()).count();
        let call =
            |ToolCall { id, function }: &ToolCall| id.len() + function.name.len() + function.arguments.len();
        let text = content.len() + name.as_ref().map_or(0, String::len);
        self.longest_token * (1 + tags + tool_calls.len()) + text + tool_calls.iter().map(call).sum::<usize>()
    }

    fn tokenize_masked(&self, text: &str, add_start: bool, masks: &Masks) -> Result<Vec<Token>, ErrorDetail> {
        let (mut tokens, mut done) = (Vec::new(), 0);
        for span in self.spans_between_controls(text) {
            if let Some(revealed) = masks.reveal(&text[span.clone()]) {
                tokens.extend(self.tokenize(&text[done..span.start], add_start && done == 0, true)?);
                for piece in revealed {
                    tokens.extend(self.tokenize(&piece, false, false)?);
                }
                done = span.end;
            }
        }
        tokens.extend(self.tokenize(&text[done..], add_start && done == 0, true)?);
        Ok(tokens)
    }

    fn spans_between_controls(&self, text: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
        let controls = self.spellings.controls.find_iter(text).map(|found| found.range());
        controls
            .chain(std::iter::once(text.len()..text.len()))
            .scan(0, |start, control| Some(std::mem::replace(start, control.end)..control.start))
    }

    /// In pieces, because llama.cpp's time grows with the square of the special tokens in a text.
    pub fn tokenize(
        &self,
        text: &str,
        add_start: bool,
        parse_control: bool,
    ) -> Result<Vec<Token>, ErrorDetail> {
        const SPECIALS_IN_PIECE: usize = 1024;
        let cuts = self
            .special_spellings
            .find_iter(text)
            .step_by(SPECIALS_IN_PIECE)
            .skip(1)
            .map(|found| found.start());
        let (mut tokens, mut start) = (Vec::new(), 0);
        for end in cuts.chain([text.len()]) {
            let piece = self.model.tokenize(&text[start..end], add_start && start == 0, parse_control);
            tokens.extend(piece.map_err(|error| {
                ErrorDetail::invalid(format!("the model's tokenizer cannot read the text ({error})"))
            })?);
            start = end;
        }
        Ok(tokens)
    }

    /// Refuses, without tokenizing it, text that cannot fit however it is cut.
    fn check_bytes(&self, bytes: usize) -> Result<(), ErrorDetail> {
        self.check_fewest(bytes / self.longest_token)
    }

    /// Refuses long texts as soon as their tokens cannot fit.
    fn check_pieces(&self, texts: &[&str]) -> Result<(), ErrorDetail> {
        self.check_fewest(self.fewest_tokens(texts, |piece| self.tokenize(piece, false, true))?)
    }

    /// Counts a piece at a time, and stops once the context is full.
    pub fn fewest_tokens(
        &self,
        texts: &[&str],
        tokenize: impl Fn(&str) -> Result<Vec<Token>, ErrorDetail>,
    ) -> Result<usize, ErrorDetail> {
        /// Shorter texts cost little more to tokenize whole than those that fit do.
        const BYTES_PER_TOKEN: usize = 6;
        const PIECE_LETTERS: usize = 1 << 15;
        const MOST_TOKENS_FROM_A_CUT: usize = 32;
        if texts.iter().map(|text| text.len()).sum::<usize>() < BYTES_PER_TOKEN * self.context {
            return Ok(0);
        }
        let mut fewest = 0;
        for mut rest in texts.iter().copied() {
            while !rest.is_empty() && fewest <= self.context {
                let piece;
                (piece, rest) =
                    rest.split_at(rest.char_indices().nth(PIECE_LETTERS).map_or(rest.len(), |(at, _)| at));
                fewest += tokenize(piece)?.len().saturating_sub(MOST_TOKENS_FROM_A_CUT);
            }
        }
        Ok(fewest)
    }

    fn check_fewest(&self, fewest: usize) -> Result<(), ErrorDetail> {
        if fewest >= self.context { Err(self.too_long(&format!("at least {fewest}"))) } else { Ok(()) }
    }

    fn check_length(&self, tokens: usize) -> Result<(), ErrorDetail> {
        match tokens {
            0 => Err(ErrorDetail::invalid("the prompt is empty; give at least one token")),
            length if length >= self.context => Err(self.too_long(&length.to_string())),
            _ => Ok(()),
        }
    }

    fn too_long(&self, length: &str) -> ErrorDetail {
        let message = format!(
            "the prompt has {length} tokens, but the context holds {} including the answer; \
             shorten the prompt, or start the server with a larger --context",
            self.context
        );
        ErrorDetail::invalid(message).with_code("context_length_exceeded")
    }

    pub fn unknown_token(&self, id: &str) -> ErrorDetail {
        let last = self.model.vocabulary_size() - 1;
        ErrorDetail::invalid(format!(
            "`{id}` is not a token id of this model, whose ids run from 0 to {last}"
        ))
    }
}

#[cfg(test)]
mod tests;
