//! The room that a chat's images take among its tokens.

use std::fmt::Display;
use std::ops::Range;

use numaserve_llama::Token;
use numaserve_protocol::{ErrorDetail, Images, Part};
use serde::{Deserialize, Serialize};

use super::masks::Masks;
use super::{Prompt, PromptReader};

#[derive(Clone, Copy, Debug)]
pub struct FittedImage {
    /// The width and the height to scale it to.
    pub sides: [u32; 2],
    pub tokens: usize,
    /// Of its pixels, and of all else that decides what the model sees of them.
    pub hash: [u8; 32],
}

impl FittedImage {
    /// What the prompt cache knows its cells by: pieces of its hash, which no token of text equals.
    pub fn cell_names(&self) -> impl Iterator<Item = Token> {
        let pieces = self.hash.as_chunks().0.iter().map(|&bytes| Token::from_le_bytes(bytes) | Token::MIN);
        pieces.cycle().take(self.tokens)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlacedImage {
    /// Among the request's images.
    pub index: usize,
    pub sides: [u32; 2],
    pub cells: Range<usize>,
}

pub fn image_refused(index: usize, problem: impl Display) -> ErrorDetail {
    ErrorDetail::invalid(format!("image {} {problem}", index + 1))
        .with_param("messages")
        .with_code("invalid_image")
}

impl PromptReader {
    /// Stops as soon as they cannot fit, because each takes long to decode.
    pub(super) fn fit_images(
        &self,
        rendered: &str,
        images: &Images,
        fit: impl Fn(usize) -> Result<FittedImage, ErrorDetail>,
    ) -> Result<Vec<FittedImage>, ErrorDetail> {
        let (mut uses, mut last) = (vec![0; images.files.len()], None);
        for part in images.parts(rendered) {
            match part {
                Part::Text("") => {}
                Part::Text(_) => last = None,
                Part::Image(index) => (uses[index], last) = (uses[index] + 1, Some(index)),
            }
        }
        if let Some(index) = uses.iter().position(|&uses| uses == 0).or(last) {
            return Err(image_refused(
                index,
                "has no place in the model's chat template; put it in a user's message",
            ));
        }
        let mut tokens = 0;
        let fit = |(index, uses): (usize, usize)| {
            self.check_fewest(tokens)?;
            fit(index).inspect(|image| tokens += uses * image.tokens)
        };
        uses.into_iter().enumerate().map(fit).collect()
    }

    pub(super) fn lay_out(
        &self,
        parts: Vec<Part>,
        fitted: &[FittedImage],
        add_start: bool,
        masks: &Masks,
    ) -> Result<Prompt, ErrorDetail> {
        let mut prompt = Prompt::default();
        for (at, part) in parts.into_iter().enumerate() {
            match part {
                Part::Text(text) => {
                    prompt.tokens.extend(self.tokenize_masked(text, add_start && at == 0, masks)?)
                }
                Part::Image(index) => {
                    let (image, start) = (&fitted[index], prompt.tokens.len());
                    prompt.tokens.extend(image.cell_names());
                    prompt.images.push(PlacedImage {
                        index,
                        sides: image.sides,
                        cells: start..prompt.tokens.len(),
                    });
                }
            }
        }
        Ok(prompt)
    }
}
