//! Brings a sequence to where an answer starts.

use numaserve_chat::{PlacedImage, Prompt};
use numaserve_llama::{Context, Projector};
use numaserve_protocol::{Logprobs, Output, Piece};

use super::answer::Shared;
use super::logprobs::Distribution;
use crate::image_file;
use crate::job::Failure;
use crate::sequence::{Attendant, Sequence};

pub(super) struct Start<'a> {
    pub shared: Shared<'a>,
    /// The answer's.
    pub index: usize,
    pub scope: &'a str,
    pub projector: Option<&'a Projector>,
    /// Of the request's earlier prompts.
    pub tokens_before: usize,
}

impl Attendant for Start<'_> {
    type Error = Failure;

    fn show(
        &self,
        context: &mut Context,
        &PlacedImage { index, sides, .. }: &PlacedImage,
    ) -> Result<(), Failure> {
        let (projector, running) =
            (self.projector.expect("the prompt was read with one"), self.shared.running);
        let image = image_file::scaled(image_file::decode(index, &running.images[index])?, sides);
        Ok(context.decode_image(projector, sides, &image, &running.cancel)?)
    }

    fn reached(&self, tokens: usize) {
        self.shared.running.tell_prefilled(self.tokens_before + tokens);
    }
}

impl Start<'_> {
    /// Sends `echo`, with its scores if they are wanted. Gives how many tokens were reused, and the first logits.
    pub(super) fn prefill<'s>(
        &self,
        sequence: &'s mut Sequence,
        prompt: &Prompt,
        echo: Option<&str>,
    ) -> Result<(usize, &'s mut [f32]), Failure> {
        let Shared { model, generation, running, .. } = self.shared;
        let send = |pieces, logprobs| running.send(Output::Token { answer: self.index, pieces, logprobs });
        echo.inspect(|&echo| send(vec![Piece::Text(echo.into())], None));
        let Some((echo, count)) = echo.zip(generation.top_logprobs) else {
            return sequence.prefill_attended(prompt, self.scope, &running.cancel, self);
        };
        // A start token that the text does not spell takes up none of it.
        let is_in_text = echo.as_bytes().starts_with(&model.piece(prompt.tokens[0], true));
        send(Vec::new(), Some(Logprobs::unscored(model.piece(prompt.tokens[0], is_in_text))));
        let score = |token, logits: &[f32]| {
            send(Vec::new(), Some(Distribution::of(logits, count).describe(token, model)))
        };
        Ok((0, sequence.prefill_scoring(prompt, self.scope, &running.cancel, score)?))
    }
}
