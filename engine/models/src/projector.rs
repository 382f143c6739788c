//! Decides which of the files around a model is its image projector.

use std::cmp::Reverse;

use crate::gguf;

#[cfg(test)]
mod tests;

/// The best first. Any other comes after these.
const PRECISIONS: [&[&str]; 4] = [&["f16", "fp16"], &["bf16"], &["f32", "fp32"], &["q8"]];

/// The projectors among `paths` that may be `model`'s, the best first. All are relative to one root.
pub fn candidates<'a>(model: &str, paths: &[&'a str]) -> Vec<&'a str> {
    let models = || paths.iter().copied().filter(|path| gguf::is_model_name(path));
    let rank = |path: &'a str| {
        // A repository may keep each quantization in a folder, and the projectors above them.
        let folder = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
        let subject = subject(path);
        let is_named_for_it = !subject.is_empty() && words(model).concat().contains(&subject);
        // Otherwise nothing says whose it is, unless all the models there are quantizations of one.
        let has_no_rival = || {
            models().all(|other| !other.starts_with(folder) || self::subject(other) == self::subject(model))
        };
        let likeness = is_named_for_it.then_some(subject.len());
        (model.starts_with(folder) && (is_named_for_it || has_no_rival()))
            .then(|| (Reverse(folder.len()), Reverse(likeness), precision(path), path))
    };
    let projectors = paths.iter().copied().filter(|path| gguf::is_projector_name(path));
    let mut ranked = Vec::from_iter(projectors.filter_map(rank));
    ranked.sort_unstable();
    // One that is less surely this model's is no substitute, whatever its precision.
    let surest = ranked.first().map(|&(nearness, likeness, ..)| (nearness, likeness));
    ranked.iter().filter(|rank| Some((rank.0, rank.1)) == surest).map(|rank| rank.3).collect()
}

fn words(path: &str) -> Vec<String> {
    let name = gguf::model_stem(path.rsplit('/').next().unwrap_or(path));
    name.split(|letter: char| !letter.is_alphanumeric()).map(str::to_lowercase).collect()
}

/// What a file's name says of its model, which for a projector is often nothing.
fn subject(path: &str) -> String {
    let is_format = |word: &str| {
        let has_bits = |kind| word.strip_prefix(kind).is_some_and(|bits| bits.parse::<u8>().is_ok());
        ["q", "iq", "tq", "mxfp", "nvfp"].into_iter().any(has_bits)
            || PRECISIONS.iter().any(|names| names.contains(&word))
    };
    let before_format = words(path).into_iter().take_while(|word| !is_format(word));
    before_format.filter(|word| !["mmproj", "model", "ud", "i1"].contains(&word.as_str())).collect()
}

fn precision(path: &str) -> usize {
    let words = words(path);
    let is_named = |names: &&[&str]| words.iter().any(|word| names.contains(&word.as_str()));
    PRECISIONS.iter().position(is_named).unwrap_or(PRECISIONS.len())
}
