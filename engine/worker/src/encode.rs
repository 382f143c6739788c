//! One request to an encoder: a vector for each input, in order.

use std::time::Instant;

use numaserve_llama::{DecodeError, Encoder};
use numaserve_protocol::{End, Output, Summary, Timings, Usage};

use crate::job::{Failure, Running, outcome};
use crate::prepare::EncoderJob;

pub(crate) fn run(encoder: &mut Encoder, job: &EncoderJob, running: &Running) -> End {
    End { outcome: outcome(encode(encoder, job, running)), cache: None }
}

fn encode(encoder: &mut Encoder, job: &EncoderJob, running: &Running) -> Result<Summary, Failure> {
    let (started, cancel) = (Instant::now(), &running.cancel);
    let mut done = 0;
    for input in job.inputs() {
        let (values, token_ids) = match *job {
            EncoderJob::Embed { token_ids, dimensions, .. } => {
                (of_unit_length(&encoder.encode(input, input.len(), cancel)?[..dimensions]), token_ids)
            }
            EncoderJob::Rerank { query_tokens, .. } => {
                (encoder.encode(input, query_tokens, cancel)?.to_vec(), None)
            }
        };
        if !values.iter().all(|value| value.is_finite()) {
            return Err(DecodeError::NotFinite.into());
        }
        running.send(Output::Vector { values, token_ids });
        done += input.len();
        running.tell_prefilled(done);
    }
    let (prompt_tokens, prompt_ms) = (job.tokens(), started.elapsed().as_secs_f64() * 1e3);
    let timings = Some(Timings { prompt_n: prompt_tokens, prompt_ms, ..Timings::default() });
    Ok(Summary { usage: Usage { prompt_tokens, ..Usage::default() }, timings, ..Summary::default() })
}

fn of_unit_length(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter().map(|value| value / length).collect()
}
