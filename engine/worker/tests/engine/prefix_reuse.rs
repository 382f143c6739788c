//! Reuse and cancellation never change an answer, on each kind of state that a model can have.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::support::cached::*;
use crate::support::*;
use numaserve_llama::{DecodeError, Model, Token};
use numaserve_worker::divergence;

/// Starts from `earlier`, and cancels `prompt` part of the way through the time that it `takes`.
fn cancel_midway<'a>(model: &'a Model, earlier: &[Token], prompt: &[Token], takes: Duration) -> Cached<'a> {
    // If this thread's neighbour is late, the prefill ends first; then the next try is sooner.
    for delay in [takes / 2, takes / 4, takes / 8] {
        let (mut cached, cancel) = (after(model, earlier), AtomicBool::new(false));
        let result = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(delay);
                cancel.store(true, Ordering::Relaxed);
            });
            cached.sequence.prefill(&marked(prompt, 0), "", &cancel).map(drop)
        });
        if matches!(result, Err(DecodeError::Cancelled)) {
            return cached;
        }
    }
    panic!("the prefill was never cancelled");
}

fn after<'a>(model: &'a Model, earlier: &[Token]) -> Cached<'a> {
    let mut cached = Cached::new(model, AMPLE, None);
    if !earlier.is_empty() {
        cached.prefill(earlier);
    }
    cached
}

fn assert_cancelling_leaves_no_trace(model: &Model) {
    let prompt = random_tokens(model, 1, 400);
    // A first turn whose last tokens the second one replaces.
    let first_turn = [&prompt[..150], &random_tokens(model, 2, 3)].concat();
    for earlier in [&[][..], &first_turn] {
        let (mut cached, started) = (after(model, earlier), Instant::now());
        let (undisturbed, takes) = (cached.prefill(&prompt), started.elapsed());
        drop(cached);
        assert!(undisturbed.0 + 8 >= earlier.len(), "only {} tokens were reused", undisturbed.0);
        let disturbed = cancel_midway(model, earlier, &prompt, takes).prefill(&prompt);
        assert!(disturbed == undisturbed, "after {} earlier tokens", earlier.len());
    }
}

/// `rewinds` is how much is reused when a prompt departs early from the one before.
fn assert_reuse_agrees_with_a_cold_run(model: &Model, rewinds: usize, most_divergence: f64) {
    let first = random_tokens(model, 3, 900);
    let next_turn = [&first[..], &[5, 6], &random_tokens(model, 4, 20)].concat();
    let departing = [&first[..100], &random_tokens(model, 5, 20)].concat();
    let third_turn = [&next_turn[..], &random_tokens(model, 6, 20)].concat();
    let mut cached = after(model, &first);
    for token in [5, 6] {
        cached.sequence.push(token, &NEVER).unwrap();
    }
    let prompts = [
        (&next_turn, 902..=902),
        (&next_turn, 914..=921),
        (&departing, rewinds..=rewinds),
        (&third_turn, 914..=914),
    ];
    let warm = prompts.clone().map(|(prompt, _)| cached.prefill(prompt));
    drop(cached);
    for ((prompt, expected), (reused, logits)) in prompts.into_iter().zip(warm) {
        assert!(expected.contains(&reused), "{reused} tokens were reused, not {expected:?}");
        let divergence = divergence(&after(model, &[]).prefill(prompt).1, &logits, model.vocabulary_size());
        assert!(divergence < most_divergence, "{divergence} after reusing {reused}");
    }
}

#[test]
fn plain_attention() {
    let (_cores, model) = (cores(), load_with_best_kernels(&pulled(SMALL)));
    assert_cancelling_leaves_no_trace(&model);
    assert_reuse_agrees_with_a_cold_run(&model, 100, 5e-3);
}

#[test]
fn recurrent_layers() {
    let (_cores, model) = (cores(), load_with_best_kernels(&stand_in("qwen3.5-35b-a3b")));
    assert!(model.is_recurrent());
    assert_cancelling_leaves_no_trace(&model);
    assert_reuse_agrees_with_a_cold_run(&model, 0, 1e-4);
}

#[test]
fn sliding_windows() {
    let (_cores, model) = (cores(), load_with_best_kernels(&stand_in("gpt-oss-20b")));
    assert_eq!(model.sliding_window(), Some(128));
    assert_cancelling_leaves_no_trace(&model);
    assert_reuse_agrees_with_a_cold_run(&model, 0, 1e-4);
}
