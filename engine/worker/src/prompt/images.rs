//! The room that a chat's images take among its tokens.

use numaserve_llama::Token;
use numaserve_protocol::{ErrorDetail, Images, Part, TokenizedPrompt};

use super::PromptReader;
use super::masks::Masks;
use crate::image_file;

impl PromptReader {
    /// Such a prompt is never cached, so it marks no places to go on from.
    pub(super) fn read_with_images(
        &self,
        rendered: &str,
        images: &Images,
        masks: &Masks,
    ) -> Result<TokenizedPrompt, ErrorDetail> {
        let (mut tokens, mut is_shown) = (Vec::new(), vec![false; images.files.len()]);
        for (at, part) in images.parts(rendered).into_iter().enumerate() {
            match part {
                Part::Text(text) => tokens.extend(self.tokenize_masked(text, at == 0, masks)?),
                Part::Image(index) => {
                    let stand_in = !Token::try_from(index).expect("a request has few images");
                    tokens.resize(tokens.len() + self.image_tokens(index, &images.files[index])?, stand_in);
                    is_shown[index] = true;
                    self.check_length(&tokens)?;
                }
            }
        }
        self.check_length(&tokens)?;
        let ends_in_image = tokens.last().is_some_and(|&token| token < 0).then(|| is_shown.len() - 1);
        match is_shown.iter().position(|&is_shown| !is_shown).or(ends_in_image) {
            Some(index) => Err(image_file::refused(
                index,
                "has no place in the model's chat template; put it in a user's message",
            )),
            None => Ok(TokenizedPrompt { tokens, ..TokenizedPrompt::default() }),
        }
    }

    /// Decodes it too, so that a broken one is refused before it waits.
    fn image_tokens(&self, index: usize, file: &str) -> Result<usize, ErrorDetail> {
        let Some(projector) = &self.projector else {
            let problem = if self.is_for_runtime {
                "images need the built-in engine"
            } else {
                "this model has no `projector` that fits it"
            };
            return Err(image_file::refused(index, format_args!("cannot be seen: {problem}")));
        };
        let _alone = self.decoding_image.lock().expect("a panic ends the process");
        let sides = image_file::decode(index, file)?.dimensions().into();
        projector
            .fitted(sides)
            .and_then(|sides| projector.tokens(sides))
            .map_err(|error| image_file::refused(index, format_args!("cannot be used: {error}")))
    }
}
