//! Text to tokens and back, for clients.

use numaserve_protocol::{Conversion, ErrorDetail};
use serde_json::{Value, json};

use super::Preparer;

impl Preparer {
    /// Answers in llama.cpp's shapes.
    pub(crate) fn convert(&self, conversion: &Conversion) -> Result<Value, ErrorDetail> {
        match conversion {
            Conversion::Tokenize { content, add_special, parse_special, with_pieces } => {
                let tokens = self
                    .reader
                    .tokenize(content, *add_special, *parse_special)
                    .map_err(|error| error.with_param("content"))?;
                let with_piece = |&id| {
                    let piece = String::from_utf8(self.reader.model.piece(id, true));
                    json!({"id": id, "piece": piece.map_or_else(|bytes| json!(bytes.into_bytes()), Value::String)})
                };
                Ok(
                    json!({"tokens": if *with_pieces { tokens.iter().map(with_piece).collect() } else { json!(tokens) }}),
                )
            }
            Conversion::Detokenize { tokens } => {
                let tokens = self.reader.known_tokens(tokens).map_err(|error| error.with_param("tokens"))?;
                let bytes =
                    Vec::from_iter(tokens.iter().flat_map(|&token| self.reader.model.piece(token, true)));
                Ok(json!({"content": String::from_utf8_lossy(&bytes)}))
            }
        }
    }
}
