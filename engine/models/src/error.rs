//! The one error of this crate.

use std::io::{self, ErrorKind};
use std::path::Path;

pub(crate) type Result<T, E = ModelError> = std::result::Result<T, E>;

/// Why a model cannot be had, and what to do about it, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ModelError {
    message: String,
    permanent: bool,
    /// A connection broke, or could not be made.
    pub(crate) is_of_connection: bool,
}

impl ModelError {
    /// True for bad input that a restart cannot mend; false for network or disk trouble.
    pub fn is_permanent(&self) -> bool {
        self.permanent
    }

    pub(crate) fn permanent(message: impl AsRef<str>) -> Self {
        Self::new(message.as_ref(), true)
    }

    pub(crate) fn transient(message: impl AsRef<str>) -> Self {
        Self::new(message.as_ref(), false)
    }

    pub(crate) fn of_connection(self) -> Self {
        Self { is_of_connection: true, ..self }
    }

    /// A checkpoint that may be sound, but that we would import wrongly or not at all.
    pub(crate) fn unsupported(reason: impl AsRef<str>) -> Self {
        Self::permanent(format!(
            "cannot import this checkpoint: {}; use a GGUF of it instead",
            reason.as_ref()
        ))
    }

    pub(crate) fn damaged(path: &Path, flaw: impl std::fmt::Display) -> Self {
        Self::permanent(format!("`{}` is damaged ({flaw}); delete it and download it again", path.display()))
    }

    pub(crate) fn reading(path: &Path, error: &io::Error) -> Self {
        let path = path.display();
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
                Self::permanent(format!("`{path}` does not exist; check the path"))
            }
            ErrorKind::PermissionDenied => {
                Self::permanent(format!("`{path}` is not readable; give this user access"))
            }
            _ => Self::transient(format!("cannot read `{path}`: {error}; check the disk")),
        }
    }

    fn new(message: &str, permanent: bool) -> Self {
        // Messages quote paths, files and servers, any of which can hold a line break.
        Self { message: message.replace(char::is_control, " "), permanent, is_of_connection: false }
    }
}

/// Names the file in an I/O error.
pub(crate) trait FileContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> FileContext<T> for io::Result<T> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| ModelError::reading(path, &error))
    }

    fn writing(self, path: &Path) -> Result<T> {
        let path = path.display();
        self.map_err(|error| {
            ModelError::transient(format!("cannot write `{path}`: {error}; check free space and permissions"))
        })
    }
}

/// Explains a file that stands where a model's file should be, given its first bytes.
pub(crate) fn refuse_placeholder(path: &Path, start: &[u8]) -> Result<()> {
    let problem = if start.is_empty() {
        "is empty; delete it and download it again"
    } else if start.starts_with(b"version https://git-lfs") {
        "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
    } else {
        return Ok(());
    };
    Err(ModelError::permanent(format!("`{}` {problem}", path.display())))
}
