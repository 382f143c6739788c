//! A prompt that asks for the code between a prefix and a suffix.

use numaserve_llama::{InfillTokens, Token};
use numaserve_protocol::{ErrorDetail, Infill};

use super::{Prompt, PromptReader};

impl PromptReader {
    /// Other files leave room for an answer of `answer_tokens`, or of a quarter of the context if that is less.
    pub fn read_infill(&self, infill: &Infill, answer_tokens: usize) -> Result<Prompt, ErrorDetail> {
        let InfillTokens { prefix, suffix, middle, project, file } =
            self.model.infill_tokens().ok_or_else(|| {
                let message =
                    "this model has no fill-in tokens, so it cannot write up to a suffix; use a code model";
                ErrorDetail::invalid(message).with_param("suffix").with_code("wrong_kind_of_model")
            })?;
        self.check_bytes(infill.prefix.len() + infill.suffix.len())?;
        self.check_pieces(&[&infill.prefix, &infill.suffix])?;
        let marked = |mark: Option<Token>, text: &str| {
            Ok::<_, ErrorDetail>(Vec::from_iter(mark.into_iter().chain(self.tokenize(text, false, false)?)))
        };
        let if_known = |mark: Option<Token>, text| mark.map_or(Ok(Vec::new()), |_| marked(mark, text));
        let start = [self.tokenize("", true, false)?, if_known(project, "project\n")?].concat();
        let before = [if_known(file, "file\n")?, marked(Some(prefix), &infill.prefix)?].concat();
        let after = [marked(Some(suffix), &infill.suffix)?, vec![middle]].concat();
        let needed = start.len() + before.len() + after.len();
        self.check_length(needed)?;

        let mut room = self.context.saturating_sub(needed + answer_tokens.clamp(1, self.context.div_ceil(4)));
        let mut files = Vec::new();
        for (name, text) in infill.files.iter().rev() {
            if name.len() + text.len() > room * self.longest_token {
                break;
            }
            let tokens = marked(file, &format!("{name}\n{text}\n"))?;
            let Some(left) = room.checked_sub(tokens.len()) else { break };
            room = left;
            files.push(tokens);
        }
        let mut tokens = Vec::from_iter(start.into_iter().chain(files.into_iter().rev().flatten()));
        // An editor's next request has the same files, and departs near the cursor.
        let (opening, cursor) = (tokens.len(), tokens.len() + before.len());
        tokens.extend(before.into_iter().chain(after));
        let turns = vec![cursor.saturating_sub(super::UNSETTLED_TOKENS)];
        Ok(Prompt { tokens, opening: Some(opening), turns, images: Vec::new() })
    }
}
