//! Reasoning in the opaque form that clients hand back. It is encoded, and not encrypted.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const MARK: &str = "numaserve:";

pub(super) fn encode_reasoning(reasoning: &str) -> String {
    STANDARD.encode(format!("{MARK}{reasoning}"))
}

/// `None` if another server made it.
pub(super) fn decode_reasoning(opaque: &str) -> Option<String> {
    let text = String::from_utf8(STANDARD.decode(opaque).ok()?).ok()?;
    text.strip_prefix(MARK).map(Into::into)
}
