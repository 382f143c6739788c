//! Who is calling. A key is known only by its digest, so no comparison's time tells anything of it.

use std::collections::HashMap;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};

use crate::caller::{Caller, Rights, Tenant};
use crate::error::ApiError;

#[derive(Clone, PartialEq)]
pub struct Key {
    pub name: String,
    pub secret: String,
    pub weight: f64,
    pub is_background: bool,
    pub cache_group: Option<String>,
    pub rights: Rights,
}

impl Key {
    /// With the settings that a key has unless its table gives others.
    pub fn new(name: String, secret: String) -> Self {
        Self { name, secret, weight: 1.0, is_background: false, cache_group: None, rights: Rights::default() }
    }
}

pub struct Keys {
    by_digest: HashMap<u128, Key>,
    /// If not, any key will do, and each is a tenant of its own.
    are_required: bool,
    share_cache: bool,
}

fn digest(secret: &[u8]) -> u128 {
    u128::from_be_bytes(*Sha256::digest(secret).first_chunk().expect("a digest has 32 bytes"))
}

impl Keys {
    pub fn new(keys: impl IntoIterator<Item = Key>, share_cache: bool) -> Self {
        let forget_secret = |key: Key| (digest(key.secret.as_bytes()), Key { secret: String::new(), ..key });
        let by_digest = HashMap::from_iter(keys.into_iter().map(forget_secret));
        Self { are_required: !by_digest.is_empty(), by_digest, share_cache }
    }

    /// Even if there are none, when everyone is refused.
    pub fn required(self) -> Self {
        Self { are_required: true, ..self }
    }

    pub(crate) fn are_required(&self) -> bool {
        self.are_required
    }

    pub(crate) fn authenticate(&self, headers: &HeaderMap) -> Result<Caller, ApiError> {
        self.caller(secret_in(headers)).ok_or_else(|| {
            let message =
                "the API key is missing or unknown; send one of this server's as `Authorization: Bearer KEY`";
            ApiError::client(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key")
        })
    }

    fn caller(&self, secret: &[u8]) -> Option<Caller> {
        let id = digest(secret);
        let key = self.by_digest.get(&id);
        let (weight, is_background) = key.map_or((1.0, false), |key| (key.weight, key.is_background));
        // What is on disk is named by these, so they never change.
        let cache_scope = match key.and_then(|key| key.cache_group.as_ref()) {
            Some(group) => format!("group {group}"),
            None if self.share_cache => "shared".into(),
            None => format!("key {id:032x}"),
        };
        let rights = key.map(|key| key.rights.clone()).unwrap_or_default();
        let caller = Caller {
            key_name: key.map(|key| key.name.clone()),
            tenant: Tenant { id, weight, is_background, places: rights.places },
            cache_scope,
            rights,
        };
        (key.is_some() || !self.are_required()).then_some(caller)
    }
}

fn secret_in(headers: &HeaderMap) -> &[u8] {
    let given = headers.get(AUTHORIZATION).or_else(|| headers.get("x-api-key"));
    let given = given.map(|value| value.as_bytes()).unwrap_or_default();
    match given.split_at_checked("bearer ".len()) {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case(b"bearer ") => secret.trim_ascii(),
        _ => given,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scopes_that_name_saved_prompts_are_fixed() {
        let key = |secret: &str, group: Option<&str>| Key {
            cache_group: group.map(Into::into),
            ..Key::new("any".into(), secret.into())
        };
        let scope = |keys: &Keys, secret| keys.caller(secret).map(|caller| caller.cache_scope);
        let [private, shared] =
            [false, true].map(|share| Keys::new([key("abc", None), key("d", Some("team"))], share));
        assert_eq!(scope(&private, b"abc").unwrap(), "key ba7816bf8f01cfea414140de5dae2223");
        assert_eq!(scope(&Keys::new([], false), b"abc"), scope(&private, b"abc"));
        assert_eq!(scope(&shared, b"abc").unwrap(), "shared");
        assert_eq!(scope(&shared, b"d").unwrap(), "group team");
        assert_eq!(scope(&shared, b""), None);
    }
}
