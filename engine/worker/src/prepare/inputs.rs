//! The inputs of an encoder, as tokens.

use numaserve_llama::Token;
use numaserve_protocol::{ErrorDetail, Job, MOST_INPUT_TOKENS, MOST_REQUEST_BYTES, Prepared, Text, TokenIds};
use serde::{Deserialize, Serialize};

use super::Preparer;

#[derive(Serialize, Deserialize)]
pub(crate) enum EncoderJob {
    /// `token_ids` says how the inputs were read, if they were ids.
    Embed { inputs: Vec<Vec<Token>>, token_ids: Option<TokenIds> },
    /// Each pair is the query and then a document.
    Rerank { pairs: Vec<Vec<Token>>, query_tokens: usize },
}

impl EncoderJob {
    pub(crate) fn inputs(&self) -> &[Vec<Token>] {
        match self {
            Self::Embed { inputs, .. } | Self::Rerank { pairs: inputs, .. } => inputs,
        }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.inputs().iter().map(Vec::len).sum()
    }

    fn prepared(self) -> Prepared {
        Prepared { prompt_tokens: self.tokens(), job: Job::new(self), ..Prepared::default() }
    }
}

impl Preparer {
    /// The model's own ids are taken as they are, with nothing put around them.
    pub(super) fn embedding(&self, inputs: &[Text]) -> Result<Prepared, ErrorDetail> {
        let ids = self.ids.as_ref().expect("its purpose was checked");
        let token_ids = ids.vocabulary_of(inputs, self.defaults.token_ids)?;
        let read = |(index, input): (usize, &Text)| {
            let tokenize = |text: &str| self.tokenize_input(text, &format!("input[{index}]"));
            match input {
                Text::String(text) => tokenize(text),
                Text::Tokens(tokens) if token_ids == Some(TokenIds::Cl100k) && !tokens.is_empty() => {
                    tokenize(&ids.text_of_cl100k(tokens, self.most_input_bytes())?)
                }
                Text::Tokens(tokens) => self.reader.known_tokens(tokens),
            }
        };
        let inputs = self.within_limits("input", inputs.iter().enumerate().map(read))?;
        Ok(EncoderJob::Embed { inputs, token_ids }.prepared())
    }

    pub(super) fn reranking(&self, query: &str, documents: &[String]) -> Result<Prepared, ErrorDetail> {
        let query = self.tokenize_input(query, "query")?;
        // BERT and ModernBERT part the two by one separator, and RoBERTa by two.
        let is_modern = self.reader.model.metadata(c"general.architecture") == Some("modern-bert".to_owned());
        let separator = query.last().copied().filter(|_| !self.reader.model.has_segments() && !is_modern);
        let pair = |(index, document): (usize, &String)| {
            let document = self.tokenize_input(document, &format!("documents[{index}]"))?;
            Ok(query.iter().copied().chain(separator).chain(document.into_iter().skip(1)).collect())
        };
        let pairs = self.within_limits("documents", documents.iter().enumerate().map(pair))?;
        Ok(EncoderJob::Rerank { pairs, query_tokens: query.len() }.prepared())
    }

    /// Spaces and unknown words take few tokens, so this bound on the work is a loose one.
    fn most_input_bytes(&self) -> usize {
        (4 * self.reader.context * self.reader.longest_token).min(MOST_REQUEST_BYTES)
    }

    fn tokenize_input(&self, text: &str, param: &str) -> Result<Vec<Token>, ErrorDetail> {
        let tokenize = |text: &str, is_framed| {
            self.reader.model.tokenize(text, is_framed, false).map_err(|error| {
                ErrorDetail::invalid(format!("`{param}` cannot be tokenized ({error})")).with_param(param)
            })
        };
        if text.len() > self.most_input_bytes() {
            return Err(self.input_too_long(param, &format!("at least {} bytes", text.len())));
        }
        match self.reader.fewest_tokens(&[text], |piece| tokenize(piece, false))? {
            fewest if fewest > self.reader.context => {
                Err(self.input_too_long(param, &format!("at least {fewest} tokens")))
            }
            _ => tokenize(text, true),
        }
    }

    fn within_limits(
        &self,
        list: &str,
        inputs: impl Iterator<Item = Result<Vec<Token>, ErrorDetail>>,
    ) -> Result<Vec<Vec<Token>>, ErrorDetail> {
        let (mut checked, mut tokens) = (Vec::new(), 0);
        for (index, input) in inputs.enumerate() {
            let (input, param) = (input?, || format!("{list}[{index}]"));
            if input.is_empty() {
                return Err(ErrorDetail::invalid(format!("`{}` has no tokens", param())).with_param(param()));
            } else if input.len() > self.reader.context {
                let with_query = if list == "documents" { " with the query" } else { "" };
                return Err(self.input_too_long(&param(), &format!("{} tokens{with_query}", input.len())));
            } else if tokens + input.len() > MOST_INPUT_TOKENS {
                let message = format!(
                    "`{list}` has over {MOST_INPUT_TOKENS} tokens in all; send it in several requests"
                );
                return Err(ErrorDetail::invalid(message).with_param(list));
            }
            tokens += input.len();
            checked.push(input);
        }
        Ok(checked)
    }

    fn input_too_long(&self, param: &str, length: &str) -> ErrorDetail {
        let message = format!(
            "`{param}` has {length}, but this model takes at most {} tokens; split the text",
            self.reader.context
        );
        ErrorDetail::invalid(message).with_param(param).with_code("context_length_exceeded")
    }
}
