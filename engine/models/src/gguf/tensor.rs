//! A tensor's entry in a header, and its size when its format is not one of ours.

pub struct Tensor {
    pub name: Vec<u8>,
    /// ggml's code, or a fork's.
    pub format: u32,
    pub row_length: u64,
    pub elements: u64,
    /// Counted from the start of the data.
    pub offset: u64,
    /// In a foreign format, this includes the padding.
    pub bytes: u64,
    /// Where in the file its format is written, with its offset after it.
    pub format_position: u64,
}

pub fn is_foreign(format: u32) -> bool {
    numaserve_llama::tensor_bytes(format, 0).is_none()
}

/// A tensor in a foreign format is taken to reach the next one, or else the end of the data.
pub fn measure_foreign(tensors: &mut [Tensor], data_bytes: u64) {
    let mut starts = Vec::from_iter(tensors.iter().map(|tensor| tensor.offset));
    starts.sort_unstable();
    for tensor in tensors.iter_mut().filter(|tensor| is_foreign(tensor.format) && tensor.elements > 0) {
        let next = starts.get(starts.partition_point(|&start| start <= tensor.offset));
        tensor.bytes = next.unwrap_or(&data_bytes).saturating_sub(tensor.offset);
    }
}
