//! A prompt with images, which is computed whole: tokens do not say what an image showed.

use std::sync::atomic::AtomicBool;

use numaserve_chat::{FittedImage, PromptPiece};
use numaserve_llama::{Context, DecodeError};

use super::Sequence;

impl Sequence<'_> {
    /// `show` appends an image. Gives the next token's logits.
    pub(crate) fn prefill_with_images<E: From<DecodeError>>(
        &mut self,
        pieces: &[PromptPiece],
        cancel: &AtomicBool,
        show: impl Fn(&mut Context, &FittedImage) -> Result<(), E>,
    ) -> Result<&mut [f32], E> {
        self.clear();
        (self.has_images, self.saved, self.known) = (true, 0, 0);
        for piece in pieces {
            match piece {
                PromptPiece::Text(tokens) => self.append(tokens, 1, cancel)?,
                PromptPiece::Image(image) => show(&mut self.context, image)?,
            }
        }
        Ok(self.context.logits())
    }
}
