//! The inputs of an encoder, as tokens one after another.

use numaserve_llama::{Purpose, Token};
use numaserve_protocol::{
    ErrorDetail, MOST_INPUT_TOKENS, MOST_REQUEST_BYTES, Prompt, Text, TokenIds, TokenizedPrompt,
};

use super::PromptReader;

impl PromptReader {
    pub(super) fn check_purpose(&self, prompt: &Prompt) -> Result<(), ErrorDetail> {
        let work = match (self.model.purpose(), prompt) {
            (Purpose::Generate, Prompt::Chat(_) | Prompt::Raw(_))
            | (Purpose::Embed, Prompt::Embed(_))
            | (Purpose::Rerank, Prompt::Rerank { .. }) => return Ok(()),
            (Purpose::Generate, _) => "generates text",
            (Purpose::Embed, _) => "gives embeddings, at /v1/embeddings",
            (Purpose::Rerank, _) => "ranks documents, at /v1/rerank",
        };
        let message = format!("this model only {work}; name another in `model` (/v1/models lists them)");
        Err(ErrorDetail::invalid(message).with_param("model").with_code("wrong_kind_of_model"))
    }

    /// The model's own ids are taken as they are, with nothing put around them.
    pub(super) fn read_inputs(&self, inputs: &[Text]) -> Result<TokenizedPrompt, ErrorDetail> {
        let ids = self.ids.as_ref().expect("its purpose was checked");
        let token_ids = ids.reading(inputs, self.defaults.token_ids)?;
        let read = |(index, input): (usize, &Text)| match input {
            Text::String(text) => self.tokenize_input(text, &format!("input[{index}]")),
            Text::Tokens(tokens) if token_ids == Some(TokenIds::Cl100k) && !tokens.is_empty() => self
                .tokenize_input(
                    &ids.text_of_cl100k(tokens, self.most_input_bytes())?,
                    &format!("input[{index}]"),
                ),
            Text::Tokens(tokens) => self.known_tokens(tokens),
        };
        Ok(TokenizedPrompt { token_ids, ..self.join("input", inputs.iter().enumerate().map(read))? })
    }

    /// The prompt's `opening` is the length of the query.
    pub(super) fn read_pairs(
        &self,
        query: &str,
        documents: &[String],
    ) -> Result<TokenizedPrompt, ErrorDetail> {
        let query = self.tokenize_input(query, "query")?;
        // BERT and ModernBERT part the two by one separator, and RoBERTa by two.
        let is_modern = self.model.metadata(c"general.architecture") == Some("modern-bert".to_owned());
        let separator = query.last().copied().filter(|_| !self.model.has_segments() && !is_modern);
        let pair = |(index, document): (usize, &String)| {
            let document = self.tokenize_input(document, &format!("documents[{index}]"))?;
            Ok(query.iter().copied().chain(separator).chain(document.into_iter().skip(1)).collect())
        };
        Ok(TokenizedPrompt {
            opening: query.len(),
            ..self.join("documents", documents.iter().enumerate().map(pair))?
        })
    }

    /// Spaces and unknown words take few tokens, so this bound on the work is a loose one.
    fn most_input_bytes(&self) -> usize {
        (4 * self.context * self.longest_token).min(MOST_REQUEST_BYTES)
    }

    fn tokenize_input(&self, text: &str, param: &str) -> Result<Vec<Token>, ErrorDetail> {
        let tokenize = |text: &str, is_framed| {
            self.model.tokenize(text, is_framed, false).map_err(|error| {
                ErrorDetail::invalid(format!("`{param}` cannot be tokenized ({error})")).with_param(param)
            })
        };
        if text.len() > self.most_input_bytes() {
            return Err(self.input_too_long(param, &format!("at least {} bytes", text.len())));
        }
        match self.fewest_tokens(&[text], |piece| tokenize(piece, false))? {
            fewest if fewest > self.context => {
                Err(self.input_too_long(param, &format!("at least {fewest} tokens")))
            }
            _ => tokenize(text, true),
        }
    }

    fn join(
        &self,
        list: &str,
        inputs: impl Iterator<Item = Result<Vec<Token>, ErrorDetail>>,
    ) -> Result<TokenizedPrompt, ErrorDetail> {
        let mut prompt = TokenizedPrompt::default();
        for (index, input) in inputs.enumerate() {
            let (input, param) = (input?, || format!("{list}[{index}]"));
            if input.is_empty() {
                return Err(ErrorDetail::invalid(format!("`{}` has no tokens", param())).with_param(param()));
            } else if input.len() > self.context {
                let with_query = if list == "documents" { " with the query" } else { "" };
                return Err(self.input_too_long(&param(), &format!("{} tokens{with_query}", input.len())));
            } else if prompt.tokens.len() + input.len() > MOST_INPUT_TOKENS {
                let message = format!(
                    "`{list}` has over {MOST_INPUT_TOKENS} tokens in all; send it in several requests"
                );
                return Err(ErrorDetail::invalid(message).with_param(list));
            }
            prompt.tokens.extend(input);
            prompt.turns.push(prompt.tokens.len());
        }
        Ok(prompt)
    }

    fn input_too_long(&self, param: &str, length: &str) -> ErrorDetail {
        let message = format!(
            "`{param}` has {length}, but this model takes at most {} tokens; split the text",
            self.context
        );
        ErrorDetail::invalid(message).with_param(param).with_code("context_length_exceeded")
    }
}
