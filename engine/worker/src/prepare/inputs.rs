//! The inputs of an encoder, as tokens.

use numaserve_llama::Token;
use numaserve_protocol::{ErrorDetail, Job, MOST_INPUT_TOKENS, MOST_REQUEST_BYTES, Prepared, Text, TokenIds};
use serde::{Deserialize, Serialize};

use super::Preparer;

#[derive(Serialize, Deserialize)]
pub(crate) enum EncoderJob {
    /// `token_ids` says how the inputs were read, if they were ids.
    Embed { inputs: Vec<Vec<Token>>, token_ids: Option<TokenIds>, dimensions: usize },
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
    pub(super) fn embedding(
        &self,
        inputs: &[Text],
        dimensions: Option<usize>,
        truncates: bool,
    ) -> Result<Prepared, ErrorDetail> {
        let (ids, width) =
            (self.ids.as_ref().expect("its purpose was checked"), self.reader.model.output_width());
        let dimensions = dimensions.unwrap_or(width);
        if dimensions > width {
            let message = format!("`dimensions` must be at most {width}, the length of this model's vectors");
            return Err(ErrorDetail::invalid(message).with_param("dimensions"));
        }
        let token_ids = ids.vocabulary_of(inputs, self.defaults.token_ids)?;
        let most_tokens = truncates.then_some(self.reader.context);
        let read = |(index, input): (usize, &Text)| {
            let tokenize = |text: &str| self.tokenize_input(text, &format!("input[{index}]"), most_tokens);
            match input {
                Text::String(text) => tokenize(text),
                Text::Tokens(tokens) if token_ids == Some(TokenIds::Cl100k) && !tokens.is_empty() => {
                    tokenize(&ids.text_of_cl100k(tokens, self.most_input_bytes())?)
                }
                Text::Tokens(tokens) => Ok(self.shortened(self.reader.known_tokens(tokens)?, most_tokens)),
            }
        };
        let inputs = self.within_limits("input", inputs.iter().enumerate().map(read))?;
        Ok(EncoderJob::Embed { inputs, token_ids, dimensions }.prepared())
    }

    /// With `most_tokens`, each document is cut to that many, and to what the query leaves.
    pub(super) fn reranking(
        &self,
        query: &str,
        documents: &[String],
        most_tokens: Option<usize>,
    ) -> Result<Prepared, ErrorDetail> {
        const SPECIAL_TOKENS: usize = 2;
        let context = self.reader.context;
        let most_tokens = most_tokens.map(|most| most.saturating_add(SPECIAL_TOKENS));
        let mut query = self.tokenize_input(query, "query", most_tokens.map(|_| context))?;
        let read = |(index, document): (usize, &String)| {
            self.tokenize_input(
                document,
                &format!("documents[{index}]"),
                most_tokens.map(|most| most.min(context)),
            )
        };
        let documents = self.within_limits("documents", documents.iter().enumerate().map(read))?;
        if most_tokens.is_some() {
            let longest = documents.iter().map(Vec::len).max().unwrap_or(0);
            query = self.shortened(query, Some(context.saturating_sub(longest).max(context / 2)));
        }
        // BERT and ModernBERT part the two by one separator, and RoBERTa by two.
        let is_modern = self.reader.model.metadata(c"general.architecture") == Some("modern-bert".to_owned());
        let separator = query.last().copied().filter(|_| !self.reader.model.has_segments() && !is_modern);
        // A document's first token is left out of the pair.
        let room = (context + 1).saturating_sub(query.len() + usize::from(separator.is_some()));
        let most_tokens = most_tokens.map(|most| most.min(room));
        let pair = |document| {
            let document = self.shortened(document, most_tokens).into_iter().skip(1);
            Ok(query.iter().copied().chain(separator).chain(document).collect())
        };
        let pairs = self.within_limits("documents", documents.into_iter().map(pair))?;
        Ok(EncoderJob::Rerank { pairs, query_tokens: query.len() }.prepared())
    }

    /// It keeps the special token that ends it.
    fn shortened(&self, mut tokens: Vec<Token>, most_tokens: Option<usize>) -> Vec<Token> {
        if let Some(most) = most_tokens.filter(|&most| tokens.len() > most) {
            let ending = tokens.last().copied().filter(|&last| self.reader.model.is_control(last));
            tokens.truncate(most.saturating_sub(usize::from(ending.is_some())));
            tokens.extend(ending);
        }
        tokens
    }

    /// Spaces and unknown words take few tokens, so this bound on the work is a loose one.
    fn most_input_bytes(&self) -> usize {
        (4 * self.reader.context * self.reader.longest_token).min(MOST_REQUEST_BYTES)
    }

    fn tokenize_input(
        &self,
        text: &str,
        param: &str,
        most_tokens: Option<usize>,
    ) -> Result<Vec<Token>, ErrorDetail> {
        let tokenize = |text: &str, is_framed| {
            self.reader.model.tokenize(text, is_framed, false).map_err(|error| {
                ErrorDetail::invalid(format!("`{param}` cannot be tokenized ({error})")).with_param(param)
            })
        };
        if most_tokens.is_some() {
            let end = (0..=self.most_input_bytes().min(text.len())).rfind(|&end| text.is_char_boundary(end));
            return Ok(self.shortened(tokenize(&text[..end.unwrap_or(0)], true)?, most_tokens));
        } else if text.len() > self.most_input_bytes() {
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
                return Err(too_many_tokens(list));
            }
            tokens += input.len();
            checked.push(input);
        }
        Ok(checked)
    }

    fn input_too_long(&self, param: &str, length: &str) -> ErrorDetail {
        let message = format!(
            "`{param}` has {length}, but this model takes at most {} tokens; split the text, or have it cut short with \
             `truncate` in the request or in the model's config",
            self.reader.context
        );
        ErrorDetail::invalid(message).with_param(param).with_code("context_length_exceeded")
    }
}

pub(super) fn too_many_tokens(list: &str) -> ErrorDetail {
    let message = format!("`{list}` has over {MOST_INPUT_TOKENS} tokens in all; send it in several requests");
    ErrorDetail::invalid(message).with_param(list)
}
