//! Copies a GGUF's header so that our llama.cpp can open it, whatever the formats of its tensors.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use numaserve_llama::tensor_bytes;

use super::Header;
use super::tensor::{Tensor, is_foreign};
use crate::error::{FileContext, ModelError, Result};

/// ggml's codes and block lengths for F32, F16, Q8_0, Q6_K, Q5_0, Q4_0, Q3_K and Q2_K.
const STAND_INS: [(u32, u64); 8] =
    [(0, 1), (1, 1), (8, 32), (14, 256), (6, 32), (2, 32), (11, 256), (10, 256)];

/// Writes the header of `source` to `target`, with a hole for the weights.
pub fn write_outline(source: &Path, target: &Path) -> Result<()> {
    let header = Header::read(source)?;
    let folder = target.parent().unwrap_or(target);
    // Whoever has an earlier outline open must not see it change.
    let mut draft = tempfile::NamedTempFile::new_in(folder).writing(target)?;
    io::copy(&mut File::open(source).reading(source)?.take(header.length), &mut draft).writing(target)?;

    // llama.cpp wants the tensors back to back, so a new size moves all that follow.
    let impossible = || ModelError::damaged(source, "a tensor has an impossible size");
    let start = header.length.next_multiple_of(header.alignment);
    let mut end = start;
    for tensor in &header.tensors {
        let (format, bytes) = known_format(tensor).ok_or_else(impossible)?;
        let entry = [&format.to_le_bytes()[..], &(end - start).to_le_bytes()].concat();
        draft.as_file().write_all_at(&entry, tensor.format_position).writing(target)?;
        let padded = bytes.checked_next_multiple_of(header.alignment);
        end = padded.and_then(|padded| end.checked_add(padded)).ok_or_else(impossible)?;
    }
    draft.as_file().set_len(end).writing(target)?;
    draft.persist(target).map(drop).map_err(|failure| failure.error).writing(target)
}

/// The tensor's own format, or else the one that fits its rows and comes nearest to its size; and the bytes in it.
fn known_format(tensor: &Tensor) -> Option<(u32, u64)> {
    if !is_foreign(tensor.format) {
        return Some((tensor.format, tensor.bytes));
    }
    let fitting = STAND_INS.into_iter().filter(|&(_, block)| tensor.row_length.is_multiple_of(block));
    let sized = fitting.filter_map(|(format, _)| Some((format, tensor_bytes(format, tensor.elements)?)));
    sized.min_by_key(|(_, bytes)| bytes.abs_diff(tensor.bytes))
}
