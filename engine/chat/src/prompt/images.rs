//! The room that a chat's images take among its tokens.

use std::fmt::Display;

use numaserve_llama::Token;
use numaserve_protocol::{ErrorDetail, Images, Part};
use serde::{Deserialize, Serialize};

use super::PromptReader;
use super::masks::Masks;

#[derive(Debug, Serialize, Deserialize)]
pub enum PromptPiece {
    Text(Vec<Token>),
    Image(FittedImage),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FittedImage {
    /// Among the request's images.
    pub index: usize,
    /// The width and the height to scale it to.
    pub sides: [u32; 2],
    pub tokens: usize,
}

/// How much of a context they take.
pub(super) fn length(pieces: &[PromptPiece]) -> usize {
    let tokens = |piece: &PromptPiece| match piece {
        PromptPiece::Text(tokens) => tokens.len(),
        PromptPiece::Image(image) => image.tokens,
    };
    pieces.iter().map(tokens).sum()
}

pub fn image_refused(index: usize, problem: impl Display) -> ErrorDetail {
    ErrorDetail::invalid(format!("image {} {problem}", index + 1))
        .with_param("messages")
        .with_code("invalid_image")
}

impl PromptReader {
    pub(super) fn read_with_images(
        &self,
        rendered: &str,
        images: &Images,
        masks: &Masks,
        fit: impl Fn(usize) -> Result<FittedImage, ErrorDetail>,
    ) -> Result<Vec<PromptPiece>, ErrorDetail> {
        let (mut pieces, mut is_shown) = (Vec::new(), vec![false; images.files.len()]);
        for (at, part) in images.parts(rendered).into_iter().enumerate() {
            match part {
                Part::Text(text) => {
                    let tokens = self.tokenize_masked(text, at == 0, masks)?;
                    pieces.extend((!tokens.is_empty()).then_some(PromptPiece::Text(tokens)));
                }
                Part::Image(index) => {
                    pieces.push(PromptPiece::Image(fit(index)?));
                    is_shown[index] = true;
                    self.check_length(length(&pieces))?;
                }
            }
        }
        self.check_length(length(&pieces))?;
        let ends_in_image = matches!(pieces.last(), Some(PromptPiece::Image(_))).then(|| is_shown.len() - 1);
        match is_shown.iter().position(|&is_shown| !is_shown).or(ends_in_image) {
            Some(index) => Err(image_refused(
                index,
                "has no place in the model's chat template; put it in a user's message",
            )),
            None => Ok(pieces),
        }
    }
}
