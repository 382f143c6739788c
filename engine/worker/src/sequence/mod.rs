//! The tokens that a context holds, and the shortest way from there, or from the cache, to the next prompt.

mod advance;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use numaserve_chat::{PlacedImage, Prompt};
use numaserve_llama::{Context, DecodeError, Model, Token};
use numaserve_protocol::{BLOCK_TOKENS, CacheReport, MOST_DRAFT_TOKENS};

use crate::cache::{Audience, PromptCache};
pub use advance::Drafted;
use advance::Speculation;

/// Saving a checkpoint costs about as much as computing this many tokens.
const FEWEST_TOKENS_BETWEEN_CHECKPOINTS: usize = 8;
/// So that a long prompt which is cancelled, or edited in the middle, is not all lost.
const MOST_TOKENS_BETWEEN_CHECKPOINTS: usize = 4096;

/// What a prefill needs from its caller.
pub(crate) trait Attendant {
    type Error: From<DecodeError>;

    /// Appends an image.
    fn show(&self, context: &mut Context, image: &PlacedImage) -> Result<(), Self::Error>;
    /// The sequence now holds this many of the prompt's tokens.
    fn reached(&self, tokens: usize);
}

/// For a prompt of text alone.
struct Unattended;

impl Attendant for Unattended {
    type Error = DecodeError;

    fn show(&self, _: &mut Context, _: &PlacedImage) -> Result<(), DecodeError> {
        unreachable!("the prompt has no image")
    }

    fn reached(&self, _: usize) {}
}

pub struct Sequence<'model> {
    model: &'model Model,
    context: Context<'model>,
    cache: PromptCache,
    /// The tokens that have rows in the context's KV cache.
    tokens: Vec<Token>,
    /// False after a batch or a restore that did not finish, when nothing but those rows can be trusted.
    intact: bool,
    /// The most tokens that it has held since it was last cleared or restored.
    longest: usize,
    /// The length of the last checkpoint of `tokens`.
    saved: usize,
    /// How many tokens of the current prompt the cache had seen before.
    known: usize,
    /// Where the current prompt's first image starts. A drafter cannot follow such a prompt.
    first_image: Option<usize>,
    speculation: Option<Speculation<'model>>,
}

impl<'model> Sequence<'model> {
    /// Computes one token, so a model that loads but cannot run fails now and not on a client's request.
    pub fn new(
        model: &'model Model,
        mut context: Context<'model>,
        cache: PromptCache,
    ) -> Result<Self, DecodeError> {
        context.find_state_layout()?;
        cache.set_shape(context.state_shape());
        Ok(Self {
            model,
            context,
            cache,
            tokens: Vec::new(),
            intact: true,
            longest: 0,
            saved: 0,
            known: 0,
            first_image: None,
            speculation: None,
        })
    }

    /// As `prefill_attended`, for a prompt of text alone.
    pub fn prefill(
        &mut self,
        prompt: &Prompt,
        scope: &str,
        cancel: &AtomicBool,
    ) -> Result<(usize, &mut [f32]), DecodeError> {
        self.prefill_attended(prompt, scope, cancel, &Unattended)
    }

    /// Makes the sequence equal to `prompt`. Gives how many tokens were reused, and the next token's logits.
    pub(crate) fn prefill_attended<A: Attendant>(
        &mut self,
        prompt: &Prompt,
        scope: &str,
        cancel: &AtomicBool,
        attendant: &A,
    ) -> Result<(usize, &mut [f32]), A::Error> {
        let tokens = &prompt.tokens[..];
        self.begin(prompt, scope);
        // The last token is always computed, for its logits.
        self.restore_longest_prefix(&tokens[..tokens.len() - 1], cancel)?;
        let reused = self.tokens.len();
        attendant.reached(reused);
        self.saved = if self.cache.touch_end(&self.tokens, Audience::NextTurn) { reused } else { 0 };
        let mut ends = self.ends(prompt);
        let to_come = ends.split_off(&reused);
        for (&length, &audience) in &ends {
            self.cache.touch_end(&tokens[..length], audience);
        }
        self.cache.save_lost_blocks(&mut self.context, reused);

        if self.cache.needs_checkpoint_at(tokens.len()) {
            for (length, audience) in to_come {
                if length == self.saved || length >= self.saved + FEWEST_TOKENS_BETWEEN_CHECKPOINTS {
                    self.compute_up_to(length, prompt, cancel, attendant)?;
                    self.save_end(audience);
                }
            }
            self.compute_up_to(tokens.len(), prompt, cancel, attendant)?;
        } else {
            self.compute_up_to(tokens.len(), prompt, cancel, attendant)?;
            // Rows stay as they are, so no batch had to stop at these.
            for (length, audience) in ends.into_iter().chain(to_come) {
                self.cache.save_end(&mut self.context, &tokens[..length], audience);
            }
        }
        Ok((reused, self.context.logits()))
    }

    /// `length` lies in no image. The prompt's last token leaves its logits.
    fn compute_up_to<A: Attendant>(
        &mut self,
        length: usize,
        Prompt { tokens, images, .. }: &Prompt,
        cancel: &AtomicBool,
        attendant: &A,
    ) -> Result<(), A::Error> {
        while self.tokens.len() < length {
            let start = self.tokens.len();
            match images.iter().find(|image| image.cells.start >= start) {
                Some(image) if image.cells.start == start => {
                    self.intact = false;
                    attendant.show(&mut self.context, image)?;
                    self.record_batch(&tokens[image.cells.clone()]);
                }
                next => {
                    let end = next
                        .map_or(length, |image| image.cells.start)
                        .min(length)
                        .min(start + self.context.batch_tokens());
                    self.append(&tokens[start..end], (end == tokens.len()).into(), cancel)?;
                }
            }
            attendant.reached(self.tokens.len());
        }
        Ok(())
    }

    /// As [`Self::prefill`], but it reuses nothing, and shows `score` each later token with the logits that predict it.
    pub fn prefill_scoring(
        &mut self,
        prompt: &Prompt,
        scope: &str,
        cancel: &AtomicBool,
        mut score: impl FnMut(Token, &[f32]),
    ) -> Result<&mut [f32], DecodeError> {
        let tokens = &prompt.tokens;
        self.begin(prompt, scope);
        self.clear();
        self.restore_longest_prefix(&[], cancel)?;
        self.saved = 0;
        let (row, mut later) = (self.model.vocabulary_size(), tokens[1..].iter());
        for batch in tokens.chunks(self.context.most_outputs()) {
            self.append(batch, batch.len(), cancel)?;
            self.context
                .logits()
                .chunks_exact(row)
                .zip(&mut later)
                .for_each(|(logits, &token)| score(token, logits));
        }
        Ok(self.context.logits().rchunks_exact_mut(row).next().expect("a prompt has a token"))
    }

    fn begin(&mut self, prompt: &Prompt, scope: &str) {
        if !self.cache.begin(scope, prompt) {
            self.clear();
        }
        self.keep_common_prefix(&prompt.tokens[..prompt.tokens.len() - 1]);
        self.first_image = prompt.first_image();
        if let Some(Speculation { drafter, rewinder, replayed, .. }) = &mut self.speculation {
            if self.first_image.is_none() {
                drafter.begin(&prompt.tokens, scope);
            }
            rewinder.forget();
            replayed.clear();
        }
    }

    /// Adds one generated token, and gives the next one's logits.
    pub fn push(&mut self, token: Token, cancel: &AtomicBool) -> Result<&mut [f32], DecodeError> {
        assert!(self.intact, "a prefill must follow a failed batch");
        self.append(&[token], 1, cancel)?;
        Ok(self.context.logits())
    }

    /// Lets the next turn go on from the end of the answer, whatever comes between.
    pub fn finish(&mut self) {
        let is_whole = self.intact && self.replay(&AtomicBool::new(false)).is_ok();
        if is_whole && self.tokens.len() >= self.saved + FEWEST_TOKENS_BETWEEN_CHECKPOINTS {
            self.save_end(Audience::AfterAnswer);
        }
    }

    /// How long other replicas have computed for it since the last call.
    pub(crate) fn take_help(&mut self) -> Duration {
        self.context.take_borrowed().time
    }

    /// What has changed in the cache since the last report.
    pub fn cache_report(&mut self) -> CacheReport {
        self.cache.report(self.tokens.len(), self.known)
    }

    fn clear(&mut self) {
        self.context.clear();
        self.tokens.clear();
        (self.intact, self.longest) = (true, 0);
    }

    fn save_end(&mut self, audience: Audience) {
        self.cache.save_end(&mut self.context, &self.tokens, audience);
        self.saved = self.tokens.len();
    }

    /// The lengths that later prompts may want to go on from.
    fn ends(&self, prompt: &Prompt) -> BTreeMap<usize, Audience> {
        if self.cache.is_off() {
            return BTreeMap::new();
        }
        let mut for_anyone = Vec::from_iter(prompt.opening);
        if self.context.state_shape().has_checkpoints {
            let text = prompt.first_image().unwrap_or(prompt.tokens.len());
            for_anyone.extend((0..text).step_by(MOST_TOKENS_BETWEEN_CHECKPOINTS));
            // An earlier prompt diverged from this one here, and there is no checkpoint nearby.
            for_anyone
                .extend(Some(self.known).filter(|&known| known >= self.tokens.len() + 2 * BLOCK_TOKENS));
        }
        let turns = prompt.turns.iter().map(|&length| (length, Audience::NextTurn));
        let all = turns.chain(for_anyone.into_iter().map(|length| (length, Audience::Anyone)));
        let is_in_image = |length: usize| {
            prompt.images.iter().any(|image| (image.cells.start + 1..image.cells.end).contains(&length))
        };
        let mut ends: BTreeMap<_, _> = all.collect();
        ends.retain(|length, _| (1..prompt.tokens.len()).contains(length) && !is_in_image(*length));
        ends
    }

    /// `outputs` is for the last batch.
    fn append(&mut self, tokens: &[Token], outputs: usize, cancel: &AtomicBool) -> Result<(), DecodeError> {
        let batches = tokens.chunks(self.context.batch_tokens());
        for (left, batch) in (0..batches.len()).rev().zip(batches) {
            self.intact = false;
            self.context.decode(batch, if left == 0 { outputs } else { 0 }, cancel)?;
            let position = self.tokens.len();
            self.record_batch(batch);
            if let Some(speculation) = self.speculation.as_mut().filter(|_| self.first_image.is_none()) {
                speculation.drafter.observe(position, batch, (&self.context, 0), cancel)?;
            }
        }
        Ok(())
    }

    /// The context now holds `batch` after the tokens that it had, and nothing more.
    fn record_batch(&mut self, batch: &[Token]) {
        self.intact = true;
        self.tokens.extend(batch);
        self.longest = self.longest.max(self.tokens.len());
        self.cache.save_new_blocks(&mut self.context, &self.tokens, self.tokens.len() - batch.len());
    }

    fn keep_common_prefix(&mut self, wanted: &[Token]) {
        let common = self.tokens.iter().zip(wanted).take_while(|(held, wanted)| held == wanted).count();
        if !self.intact || common < self.tokens.len() {
            self.tokens.truncate(common);
            self.intact = self.can_truncate(common) && self.context.truncate(common);
        }
    }

    /// Makes the sequence the longest prefix of `wanted` that takes no computing. Its tokens are a prefix already.
    fn restore_longest_prefix(
        &mut self,
        mut wanted: &[Token],
        cancel: &AtomicBool,
    ) -> Result<(), DecodeError> {
        self.known = 0;
        loop {
            let rows = self.tokens.len().min(wanted.len());
            let at_hand = if self.intact { self.tokens.len() } else { 0 };
            let reach = self.cache.reach(wanted, rows, at_hand);
            self.known = self.known.max(reach.known);
            self.cache.go_on_from(&wanted[..reach.resumable]);
            if reach.resumable == at_hand {
                if !self.intact {
                    self.clear();
                }
                return Ok(());
            }
            match self.restore(&wanted[..reach.resumable], cancel)? {
                Some(failed_at) => wanted = &wanted[..failed_at - 1],
                None => return Ok(()),
            }
        }
    }

    /// Gives the length at which an entry proved to be lost or damaged, if one did.
    fn restore(&mut self, tokens: &[Token], cancel: &AtomicBool) -> Result<Option<usize>, DecodeError> {
        // Otherwise rows left from another conversation's sliding window could be taken for this one's.
        self.context.clear();
        self.intact = false;
        let is_whole = self.cache.is_whole_at(tokens.len());
        self.tokens.truncate(if is_whole { 0 } else { tokens.len() });
        for index in self.cache.blocks_in(self.tokens.len()..tokens.len()).filter(|_| !is_whole) {
            let end = (index + 1) * BLOCK_TOKENS;
            if cancel.load(Ordering::Relaxed) {
                return Err(DecodeError::Cancelled);
            } else if !self.cache.restore_block(&mut self.context, index) {
                return Ok(Some(end));
            }
            self.tokens.extend(&tokens[self.tokens.len()..end]);
        }
        if !self.cache.restore_end(&mut self.context, tokens) {
            self.context.clear();
            return Ok(Some(tokens.len()));
        }
        self.tokens.extend(&tokens[self.tokens.len()..]);
        (self.intact, self.longest) = (true, tokens.len());
        Ok(None)
    }

    /// Whether every layer still holds all that the token at `length` looks back at.
    fn can_truncate(&self, length: usize) -> bool {
        let needed = self.model.sliding_window().map_or(0, |window| length.saturating_sub(window));
        // Wrong guesses push out a few more of a ring's tokens. Counting on those would let drafts change the way back.
        let is_safe =
            self.context.ring_cells().is_none_or(|cells| self.longest + MOST_DRAFT_TOKENS <= needed + cells);
        is_safe
            // A position says where to cut, and from an image on it is not a token's index.
            && self.first_image.is_none_or(|first| length <= first)
            && !self.model.is_recurrent()
            && self.context.oldest_position().is_some_and(|oldest| oldest <= needed)
    }
}
