//! What lending would gain on more threads than this machine has, and what crosses between the replicas for it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use numaserve_llama::{Borrowed, Context, ContextSettings, DecodeError, Lender, Model, PartTimes, Siblings};
use numaserve_protocol::measure::{LentPath, LentPaths, Subject};

use super::MeasureError;
use super::critical_path::time;
use super::dummy::{context_and_tokens, prompt_batches};
use crate::start::choose_kernels;

const PREFILL_ROUNDS: usize = 3;
const DECODE_ROUNDS: usize = 15;
/// Each thread must first learn how much to lend.
const WARM_UP_TOKENS: usize = 64;

pub(super) fn lent_paths(
    subject: &Subject,
    (lender_cpu, socket): (usize, &Path),
    depth: usize,
    threads: usize,
) -> Result<LentPaths, MeasureError> {
    let model = Arc::new(Model::load(&subject.model, choose_kernels(subject.kernels)?)?);
    let (mut context, tokens) =
        context_and_tokens(&model, subject, depth + WARM_UP_TOKENS + 2 * DECODE_ROUNDS)?;
    let needs_kernels = || MeasureError::Lending(std::io::Error::other("it needs our kernels"));
    let arithmetic = model.kernels().zip(context.choose_streaming()?).ok_or_else(needs_kernels)?;
    let seat = |own_seat| Siblings {
        edition: 0,
        sockets: vec![socket.into(); 2],
        core_flags: vec![socket.with_extension("taken"); 2],
        own_seat,
        others: vec![1 - own_seat],
    };
    let mailbox = ("measured", usize::try_from(context.memory_use()?.state).unwrap_or(0));
    let lender = Lender::start(
        Arc::clone(&model),
        arithmetic,
        &ContextSettings::new(0, vec![lender_cpu]),
        &seat(1),
        mailbox,
    );
    let lender = lender
        .and_then(|lender| context.borrow_from(&seat(0)).map(|()| lender))
        .map_err(MeasureError::Lending)?;

    let (prompt, mut answer) =
        (prompt_batches(&tokens[..depth], subject.batch_tokens), tokens[depth..].chunks(1));
    let prefill = |context: &mut Context| {
        context.clear();
        time(context, threads, &prompt)
    };
    prefill(&mut context)?;
    let (times, crossed) = in_rounds(PREFILL_ROUNDS, &mut context, &lender, prefill)?;
    // A run is lent in one round and kept in the next, so only whole rounds can be compared.
    let prefill = path(times.map(|rounds| median_of(rounds.chunks(1).map(seconds).collect())), crossed);

    let mut decode =
        |context: &mut Context| time(context, threads, &[(answer.next().expect("there are enough"), 1)]);
    (0..WARM_UP_TOKENS).try_for_each(|_| decode(&mut context).map(drop))?;
    let (times, crossed) = in_rounds(DECODE_ROUNDS, &mut context, &lender, decode)?;
    Ok(LentPaths { prefill, decode: path(times.map(|rounds| seconds(&rounds)), crossed) })
}

/// The rounds without the lender and those with it, and what crossed in each of the latter.
fn in_rounds(
    rounds: usize,
    context: &mut Context,
    lender: &Lender,
    mut time: impl FnMut(&mut Context) -> Result<PartTimes, DecodeError>,
) -> Result<([Vec<PartTimes>; 2], Vec<Borrowed>), DecodeError> {
    let (mut alone, mut lent, mut crossed) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        alone.push(lender.pausing(|| time(context))?);
        context.take_borrowed();
        lent.push(time(context)?);
        crossed.push(context.take_borrowed());
    }
    Ok(([alone, lent], crossed))
}

fn seconds(rounds: &[PartTimes]) -> Duration {
    let times = PartTimes::median(rounds);
    times.critical_path() + times.outside
}

fn median_of<T: Ord + Copy>(mut values: Vec<T>) -> T {
    values.sort_unstable();
    values[values.len() / 2]
}

fn path([alone, lent]: [Duration; 2], crossed: Vec<Borrowed>) -> LentPath {
    let median = |of: fn(&Borrowed) -> usize| median_of(crossed.iter().map(of).collect()) as f64;
    LentPath {
        seconds_alone: alone.as_secs_f64(),
        seconds_lent: lent.as_secs_f64(),
        exchanges: median(|round| round.exchanges),
        bytes: median(|round| round.bytes + round.cache_bytes),
    }
}
