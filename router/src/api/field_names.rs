//! A worker names a field as a chat completion does. This puts the client's own name for it into the error.

use std::collections::HashMap;

use crate::error::ApiError;

/// Maps a field's path in a chat completion to its path in the client's request.
#[derive(Debug, Default)]
pub(super) struct FieldNames(HashMap<String, String>);

impl FieldNames {
    /// This also covers the fields inside `chat_path` that have no entry of their own.
    pub(super) fn note(&mut self, chat_path: impl Into<String>, origin: &str) {
        self.0.insert(chat_path.into(), origin.into());
    }

    pub(super) fn reword(&self, mut error: ApiError) -> ApiError {
        let detail = &mut *error.detail;
        let Some(param) = &mut detail.param else { return error };
        let ends = param.match_indices(['.', '[']).map(|(at, _)| at).chain([param.len()]);
        if let Some(origin) = ends.rev().find_map(|end| self.0.get(&param[..end])) {
            detail.message = detail.message.replacen(&format!("`{param}`"), &format!("`{origin}`"), 1);
            param.clone_from(origin);
        }
        error
    }
}
