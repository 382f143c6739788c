//! The names of saved states. Each is a hash of the model, the scope and every token before it, so no prompt
//! can name what another model computed or another scope sent.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use numaserve_chat::Prompt;
use numaserve_llama::{Model, Token};
use numaserve_protocol::{Adapter, BLOCK_TOKENS, KvCache};
use sha2::{Digest, Sha256};

/// How the bytes of a state are laid out, which llama.cpp decides. Raise it only when the stored fixture no
/// longer restores rightly: every entry that users have on disk then becomes a miss.
pub(super) const STATE_LAYOUT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub [u8; 16]);

impl Key {
    fn of(hasher: Sha256) -> Self {
        Self(*hasher.finalize().first_chunk().expect("a digest has 32 bytes"))
    }

    fn followed_by(self, kind: &str, tokens: &[Token]) -> Self {
        let mut hasher = Sha256::new_with_prefix(self.0).chain_update(kind);
        tokens.iter().for_each(|token| hasher.update(token.to_le_bytes()));
        Self::of(hasher)
    }
}

/// All that decides a state, other than the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(Key);

impl Identity {
    pub fn named(name: &str) -> Self {
        Self(Key::of(Sha256::new_with_prefix(name)))
    }

    pub(crate) fn with(self, setting: &str) -> Self {
        Self(self.0.followed_by(setting, &[]))
    }

    pub(crate) fn with_adapter(self, adapter: Option<&Adapter>) -> io::Result<Self> {
        let Some(Adapter { file, scale }) = adapter else { return Ok(self) };
        Ok(self.with(&format!("adapter {:?} {scale}", Self::of_files(std::slice::from_ref(file))?.bytes())))
    }

    pub(crate) fn bytes(self) -> [u8; 16] {
        self.0.0
    }

    /// The names of the first layout say nothing of it.
    pub(super) fn in_layout(self, layout: u32) -> Self {
        if layout == 1 { self } else { self.with(&format!("layout {layout}")) }
    }

    /// By length, time and samples: hashing all of a large model would take as long as loading it.
    pub(crate) fn of_files(paths: &[PathBuf]) -> io::Result<Self> {
        const SAMPLES: u64 = 256;
        let (mut hasher, mut sample) = (Sha256::new(), [0; 4096]);
        for path in paths {
            let file = File::open(path)?;
            let about = file.metadata()?;
            hasher.update(format!("{} {} {}", about.len(), about.mtime(), about.mtime_nsec()));
            for index in 0..SAMPLES {
                let length = file.read_at(&mut sample, about.len() / SAMPLES * index)?;
                hasher.update(&sample[..length]);
            }
        }
        Ok(Self(Key::of(hasher)))
    }

    pub(crate) fn with_settings(self, model: &Model, context: usize, cache: KvCache) -> Self {
        let first_context = model.architecture_metadata("rope.scaling.original_context_length");
        // Some models rotate their keys differently in a context longer than their first one.
        let is_stretched = first_context.is_some_and(|first| context > first);
        let kernels = model.kernels().map_or("off", |kernels| kernels.without_amx().name());
        // Prompts on disk are named by this, and those of an f16 cache by the first two alone.
        let cache = if cache == KvCache::F16 { "" } else { cache.name() };
        self.with(&format!("{kernels} {is_stretched}{cache}"))
    }
}

/// The keys along one list of tokens, which every method must be given again.
pub(crate) struct Prefixes {
    /// Of the scope alone, and then up to the end of each whole block.
    chain: Vec<Key>,
    /// How many tokens come before the first image, if there is one.
    first_image: Option<usize>,
}

impl Prefixes {
    pub(crate) fn new(identity: Identity, scope: &str, prompt: &Prompt) -> Self {
        let chain = vec![identity.0.followed_by(scope, &[])];
        let mut prefixes = Self { chain, first_image: prompt.first_image() };
        prefixes.extend(&prompt.tokens);
        prefixes
    }

    pub(crate) fn extend(&mut self, tokens: &[Token]) {
        for block in tokens.chunks_exact(BLOCK_TOKENS).skip(self.chain.len() - 1) {
            self.chain.push(self.chain[self.chain.len() - 1].followed_by("block", block));
        }
    }

    /// How many of the first `length` tokens come before any image.
    pub(crate) fn text_within(&self, length: usize) -> usize {
        self.first_image.map_or(length, |first| first.min(length))
    }

    pub(crate) fn has_scope_of(&self, other: &Self) -> bool {
        self.chain[0] == other.chain[0]
    }

    /// Names the rows of one whole block.
    pub(crate) fn block(&self, index: usize) -> Key {
        self.chain[index + 1]
    }

    /// Names what whole blocks leave of the state after `tokens`: the last few rows, and the checkpoint.
    pub(crate) fn end(&self, tokens: &[Token]) -> Key {
        let blocks = tokens.len() / BLOCK_TOKENS;
        self.chain[blocks].followed_by("end", &tokens[blocks * BLOCK_TOKENS..])
    }

    /// What the router knows the first `length` tokens by: their last whole block.
    pub(crate) fn hint(&self, length: usize) -> Option<u64> {
        let blocks = length / BLOCK_TOKENS;
        self.chain[blocks].0.first_chunk().filter(|_| blocks > 0).map(|&bytes| u64::from_le_bytes(bytes))
    }

    /// One for each whole block of the first `length` tokens.
    pub(crate) fn hints(&self, length: usize) -> impl Iterator<Item = u64> {
        (BLOCK_TOKENS..=length).step_by(BLOCK_TOKENS).filter_map(|length| self.hint(length))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn a_files_identity_is_fixed_and_follows_its_time_and_its_content() {
        let identity = |byte: u8, seconds| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, [byte; 10_000]).unwrap();
            file.as_file().set_modified(UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
            format!("{:032x}", u128::from_be_bytes(Identity::of_files(&[file.path().into()]).unwrap().0.0))
        };
        assert_eq!(
            identity(1, 1),
            "73c15930af51f4a0cfa6dc23bb9c5b43",
            "what users have on disk is named by this"
        );
        assert_ne!(identity(1, 1), identity(2, 1));
        assert_ne!(identity(1, 1), identity(1, 2));
    }

    #[test]
    fn each_layout_has_names_of_its_own_and_the_first_keeps_those_that_it_had() {
        let model = Identity::named("a model");
        let [first, second, third] = [1, 2, 3].map(|layout| model.in_layout(layout));
        assert!(first == model && second != first && third != second && third != first);
    }
}
