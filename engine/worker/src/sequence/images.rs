//! A prompt with images, which is computed whole: tokens do not say what an image showed.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{Context, DecodeError, Token};

use super::Sequence;

impl Sequence<'_> {
    /// `show` appends the image of an index. Gives the next token's logits.
    pub(crate) fn prefill_with_images<E: From<DecodeError>>(
        &mut self,
        tokens: &[Token],
        cancel: &AtomicBool,
        show: impl Fn(&mut Context, usize) -> Result<(), E>,
    ) -> Result<&mut [f32], E> {
        self.clear();
        (self.has_images, self.saved, self.known) = (true, 0, 0);
        for run in tokens.chunk_by(|&a, &b| a == b || a.min(b) >= 0) {
            match usize::try_from(!run[0]) {
                Ok(image) => show(&mut self.context, image)?,
                Err(_) => self.append(run, 1, cancel)?,
            }
        }
        Ok(self.context.logits())
    }
}
