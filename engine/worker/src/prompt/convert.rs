//! Text to tokens and back, for clients.

use numaserve_protocol::{Conversion, ErrorDetail};
use serde_json::{Value, json};

use super::PromptReader;

impl PromptReader {
    /// Answers in llama.cpp's shapes.
    pub(crate) fn convert(&self, conversion: &Conversion) -> Result<Value, ErrorDetail> {
        match conversion {
            Conversion::Tokenize { content, add_special, parse_special, with_pieces } => {
                let tokens = self
                    .tokenize(content, *add_special, *parse_special)
                    .map_err(|error| error.with_param("content"))?;
                let with_piece = |&id| {
                    let piece = String::from_utf8(self.model.piece(id, true));
                    json!({"id": id, "piece": piece.map_or_else(|bytes| json!(bytes.into_bytes()), Value::String)})
                };
                Ok(
                    json!({"tokens": if *with_pieces { tokens.iter().map(with_piece).collect() } else { json!(tokens) }}),
                )
            }
            Conversion::Detokenize { tokens } => {
                if let Some(token) = tokens.iter().find(|&&token| !self.model.has_token(token)) {
                    return Err(self.unknown_token(&token.to_string()).with_param("tokens"));
                }
                let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| self.model.piece(token, true)));
                Ok(json!({"content": String::from_utf8_lossy(&bytes)}))
            }
        }
    }
}
