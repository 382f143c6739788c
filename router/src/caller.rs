//! Who sent a request.

#[derive(Clone)]
pub(crate) struct Caller {
    /// The key's name in the config.
    pub key_name: Option<String>,
    pub tenant: Tenant,
    pub cache_scope: String,
    pub rights: Rights,
}

/// What a key may do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Names of the models that it may use. `None` is all.
    pub models: Option<Vec<String>>,
    /// The longest answer.
    pub max_tokens: Option<usize>,
    /// How many of its requests may wait, for all models together.
    pub places: Option<usize>,
    /// It sees the other keys' names and usage.
    pub is_admin: bool,
}

impl Rights {
    /// Whether it may use the model that `is_called` by its names.
    pub fn allow(&self, is_called: impl Fn(&str) -> bool) -> bool {
        self.models.as_ref().is_none_or(|names| names.iter().any(|name| is_called(name)))
    }
}

/// Whose request it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tenant {
    pub id: u128,
    pub weight: f64,
    pub is_background: bool,
    /// As in [`Rights`].
    pub places: Option<usize>,
}
