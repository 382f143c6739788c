//! Decides which files of a repository are the model that was asked for.

use std::collections::BTreeMap;

use super::listing::Listing;
use crate::error::{ModelError, Result};
use crate::gguf::{self, Part};
use crate::import;

const DEFAULT_QUANT: &str = "Q4_K_M";

#[derive(Debug, PartialEq, Eq)]
pub enum Choice {
    Gguf { first: String, rest: Vec<String> },
    Checkpoint,
}

/// What the part of a source after the repository's name asks for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub quant: Option<&'a str>,
    /// A drafter will do where no model matches.
    pub is_draft: bool,
}

pub fn choose(repository: &str, listing: &Listing, Wanted { quant, is_draft }: Wanted) -> Result<Choice> {
    // The parts of a split model share a stem.
    let by_stem = |is_wanted: fn(&str) -> bool| {
        let files = listing.files.keys().filter(|name| is_wanted(name));
        BTreeMap::from_iter(files.map(|name| (gguf::model_stem(name), name.as_str())))
    };
    let (models, drafters) = (by_stem(gguf::is_model_name), by_stem(gguf::is_drafter_name));
    let wanted = quant.unwrap_or(DEFAULT_QUANT);
    let has_match =
        |files: &BTreeMap<&str, &str>| !matching(&Vec::from_iter(files.keys().copied()), wanted).is_empty();
    let is_named = drafters.keys().any(|stem| stem.eq_ignore_ascii_case(gguf::model_stem(wanted)));
    // With nothing else there, their headers are left to say what they are.
    let is_alone =
        models.is_empty() && !listing.files.contains_key(import::CONFIG) && (is_draft || listing.whole);
    let wants_drafter = is_named || is_alone || is_draft && !has_match(&models) && has_match(&drafters);
    let models = if wants_drafter { drafters } else { models };
    let stems: Vec<&str> = models.keys().copied().collect();
    let has = |name: &str| listing.files.contains_key(name);
    let problem = match (&matching(&stems, wanted)[..], &stems[..]) {
        ([stem], _) => return Ok(all_parts(models[stem])),
        ([], [only]) if quant.is_none() && listing.whole => return Ok(all_parts(models[only])),
        ([], _) if has(import::CONFIG) && import::has_weights(has) => return Ok(Choice::Checkpoint),
        ([], []) => "has neither a GGUF nor a safetensors checkpoint; use a GGUF of this model".to_owned(),
        ([], _) => format!("has no {wanted} file; put one of these after a colon: {}", labels(&stems)),
        (several, _) => {
            format!("has several {wanted} files; put one of these after a colon: {}", several.join(", "))
        }
    };
    Err(ModelError::permanent(format!("`{repository}` {problem}")))
}

fn all_parts(name: &str) -> Choice {
    match Part::of(name) {
        Some(part) => Choice::Gguf { first: part.name(1), rest: part.all_names().skip(1).collect() },
        None => Choice::Gguf { first: name.to_owned(), rest: Vec::new() },
    }
}

/// The stems that pass the strictest test which any of them passes.
fn matching<'a>(stems: &[&'a str], wanted: &str) -> Vec<&'a str> {
    let wanted = wanted.to_uppercase();
    let wanted = gguf::model_stem(&wanted);
    let dynamic = format!("UD-{wanted}");
    let tests: [&dyn Fn(&str) -> bool; 3] =
        [&|stem| stem == wanted, &|stem| has_word(stem, wanted) && !has_word(stem, &dynamic), &|stem| {
            has_word(stem, wanted)
        }];
    let passing = |test: &dyn Fn(&str) -> bool| {
        stems.iter().copied().filter(|stem| test(&stem.to_uppercase())).collect()
    };
    tests.into_iter().map(passing).find(|found: &Vec<_>| !found.is_empty()).unwrap_or_default()
}

/// An underscore can start a word but not end one, since Q4_K is not Q4_K_M.
fn has_word(stem: &str, word: &str) -> bool {
    stem.match_indices(word).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + word.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

/// The file names without the model's name that starts them all.
fn labels(stems: &[&str]) -> String {
    let names: Vec<&str> = stems.iter().map(|stem| stem.rsplit('/').next().unwrap_or(stem)).collect();
    let first = names.first().copied().unwrap_or_default();
    let mut ends = first.rmatch_indices(['-', '.']).map(|(index, _)| index + 1);
    let shared = ends.find(|&end| names.iter().all(|name| name.starts_with(&first[..end]))).unwrap_or(0);
    names.iter().map(|name| &name[shared..]).collect::<Vec<_>>().join(", ")
}
