//! Token ids on OpenAI's route for embeddings, where clients such as LangChain send those of OpenAI's models.

use numaserve_llama::{Model, Token};
use numaserve_protocol::{ErrorDetail, Text, TokenIds};
use tiktoken_rs::CoreBPE;

const ADVICE: &str =
    "put the model's special tokens around its own ids, or give it `token_ids = \"model\"` in the config";

pub(super) struct IdReader {
    cl100k: CoreBPE,
    /// The special tokens that the model puts before and after a text.
    frame: [Vec<Token>; 2],
}

impl IdReader {
    pub(super) fn new(model: &Model) -> Self {
        let framed = model.tokenize("a", true, false).unwrap_or_default();
        let bare = model.tokenize("a", false, false).unwrap_or_default();
        let start = framed.iter().position(|token| Some(token) == bare.first()).unwrap_or(0);
        let frame = [&framed[..start], framed.get(start + bare.len()..).unwrap_or_default()].map(Vec::from);
        Self { cl100k: tiktoken_rs::cl100k_base().expect("it is built in"), frame }
    }

    /// Whose ids the inputs hold. `None` if they are all text.
    pub(super) fn vocabulary_of(
        &self,
        inputs: &[Text],
        usual: TokenIds,
    ) -> Result<Option<TokenIds>, ErrorDetail> {
        let [start, end] = &self.frame;
        let mut readings = inputs.iter().enumerate().filter_map(|(index, input)| {
            let Text::Tokens(ids) = input else { return None };
            let is_framed = start.len() + end.len() > 0 && ids.starts_with(start) && ids.ends_with(end);
            Some((index, if is_framed { TokenIds::Model } else { usual }))
        });
        let Some((_, first)) = readings.next() else { return Ok(None) };
        match readings.find(|&(_, reading)| reading != first) {
            None => Ok(Some(first)),
            Some((index, _)) => Err(ErrorDetail::invalid(format!(
                "only one of `input[0]` and `input[{index}]` has the model's special tokens around it, so its ids may be \
                 the model's or cl100k's; {ADVICE}"
            ))),
        }
    }

    /// A client that cuts a long text into runs of ids may cut a character too.
    /// Stops once it has over `most_bytes`.
    pub(super) fn text_of_cl100k(&self, ids: &[Token], most_bytes: usize) -> Result<String, ErrorDetail> {
        let mut bytes = Vec::new();
        for ids in ids.chunks(1024) {
            let more = self.cl100k.decode_bytes(&Vec::from_iter(ids.iter().map(|id| id.cast_unsigned())));
            bytes.extend(more.map_err(|error| {
                ErrorDetail::invalid(format!(
                    "`{}` is not a token id of cl100k; {ADVICE}",
                    error.token.cast_signed()
                ))
            })?);
            if bytes.len() > most_bytes {
                break;
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}
