//! A sequence with a prompt cache, driven as a worker drives it.

use std::sync::Arc;
use std::time::Duration;

use numaserve_chat::Prompt;
use numaserve_llama::{Context, Model, Token};
use numaserve_protocol::DiskSpec;
use numaserve_worker::{Catalog, Identity, PromptCache, Sequence};

use super::{NEVER, settings};

pub const AMPLE: u64 = 1 << 30;

pub struct Cached<'model> {
    pub sequence: Sequence<'model>,
    catalog: Arc<Catalog>,
}

pub fn marked(tokens: &[Token], opening: usize) -> Prompt {
    Prompt {
        tokens: tokens.into(),
        opening: Some(opening),
        turns: vec![tokens.len().saturating_sub(8)],
        images: Vec::new(),
    }
}

impl<'model> Cached<'model> {
    pub fn new(model: &'model Model, budget: u64, disk: Option<&DiskSpec>) -> Self {
        Self::named("the model", model, budget, disk)
    }

    pub fn named(name: &str, model: &'model Model, budget: u64, disk: Option<&DiskSpec>) -> Self {
        let catalog = Arc::new(Catalog::new(Identity::named(name), disk).unwrap());
        let (context, cache) =
            (Context::new(model, &settings(1024)).unwrap(), PromptCache::new(catalog.clone(), budget));
        Self { sequence: Sequence::new(model, context, cache).unwrap(), catalog }
    }

    pub fn prefill(&mut self, tokens: &[Token]) -> (usize, Vec<f32>) {
        self.prefill_in("", &marked(tokens, 0))
    }

    pub fn prefill_in(&mut self, scope: &str, prompt: &Prompt) -> (usize, Vec<f32>) {
        let (reused, logits) = self.sequence.prefill(prompt, scope, &NEVER).unwrap();
        let answer = (reused, logits.to_vec());
        self.wait_for_disk();
        answer
    }

    /// Gives how much of the prompt was reused.
    pub fn answer(&mut self, prompt: &Prompt, answer: &[Token]) -> usize {
        let (reused, _) = self.prefill_in("", prompt);
        for &token in answer {
            self.sequence.push(token, &NEVER).unwrap();
        }
        self.sequence.finish();
        self.wait_for_disk();
        reused
    }

    fn wait_for_disk(&self) {
        while self.catalog.is_writing() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
