//! One request to an encoder: a vector for each input, in order.

use std::time::Instant;

use numaserve_llama::{DecodeError, Encoder};
use numaserve_protocol::{Chunk, ChunkChoice, ErrorDetail, FinishReason, Prompt, Timings, Usage};

use crate::generate::Job;

pub(crate) fn run(encoder: &mut Encoder, job: Job) {
    match encode(encoder, &job) {
        Ok(()) | Err(DecodeError::Cancelled) => {}
        Err(error) => {
            job.send(Chunk { error: Some(ErrorDetail::server(error.to_string())), ..Chunk::default() })
        }
    }
}

fn encode(encoder: &mut Encoder, job: &Job) -> Result<(), DecodeError> {
    let (prompt, started, mut start) = (&job.prompt, Instant::now(), 0);
    for &end in &prompt.turns {
        let input = &prompt.tokens[std::mem::replace(&mut start, end)..end];
        let vector = match job.request.prompt {
            Prompt::Rerank { .. } => encoder.encode(input, prompt.opening, &job.cancel)?.to_vec(),
            _ => of_unit_length(encoder.encode(input, input.len(), &job.cancel)?),
        };
        if !vector.iter().all(|value| value.is_finite()) {
            return Err(DecodeError::NotFinite);
        }
        job.send(Chunk {
            choices: vec![ChunkChoice {
                vector: Some(vector),
                token_ids: prompt.token_ids,
                ..ChunkChoice::default()
            }],
            ..Chunk::default()
        });
    }
    let tokens = prompt.tokens.len();
    job.send(Chunk {
        choices: vec![ChunkChoice { finish_reason: Some(FinishReason::Stop), ..ChunkChoice::default() }],
        usage: Some(Usage { prompt_tokens: tokens, total_tokens: tokens, ..Usage::default() }),
        timings: Some(Timings {
            prompt_n: tokens,
            prompt_ms: started.elapsed().as_secs_f64() * 1e3,
            ..Timings::default()
        }),
        ..Chunk::default()
    });
    Ok(())
}

fn of_unit_length(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter().map(|value| value / length).collect()
}
