//! The ids of rows, workloads and journals.

use sha2::{Digest, Sha256};

/// A short name for what `value` holds. It begins with a letter, so that no spreadsheet takes it for a number.
pub(crate) fn digest(value: &impl serde::Serialize) -> String {
    format!("c{:.9}", format!("{:x}", Sha256::digest(serde_json::json!(value).to_string())))
}
