//! Writes a GGUF of float tensors, front to back.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use super::{DEFAULT_ALIGNMENT, MAGIC, kind};

const VERSION: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    U32(u32),
    F32(f32),
    Text(String),
    Bytes(Vec<u8>),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Texts(Vec<String>),
}

#[derive(Clone, Debug, Default)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: Value) {
        self.0.insert(key.into(), value);
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }
}

/// The discriminants are ggml's type codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32 = 0,
    F16 = 1,
    Bf16 = 30,
}

impl Float {
    pub fn width(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

pub struct TensorEntry {
    pub name: String,
    /// Outermost dimension first, as in safetensors.
    pub shape: Vec<usize>,
    pub format: Float,
}

impl TensorEntry {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.format.width()) as u64
    }
}

/// The data of each of `tensors` must follow, in order, through [`write_padded`].
pub fn write_header(sink: impl Write, metadata: &Metadata, tensors: &[TensorEntry]) -> io::Result<()> {
    let mut header = [*MAGIC, VERSION.to_le_bytes()].concat();
    put_length(&mut header, tensors.len());
    put_length(&mut header, metadata.0.len());
    for (key, value) in &metadata.0 {
        put_text(&mut header, key);
        put_value(&mut header, value);
    }
    let mut offset = 0u64;
    for tensor in tensors {
        put_text(&mut header, &tensor.name);
        header.extend(u32::try_from(tensor.shape.len()).map_err(io::Error::other)?.to_le_bytes());
        tensor.shape.iter().rev().for_each(|&extent| put_length(&mut header, extent));
        header.extend((tensor.format as u32).to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += tensor.bytes().next_multiple_of(DEFAULT_ALIGNMENT);
    }
    write_padded(sink, &header)
}

/// Writes `bytes`, padded to the alignment.
pub fn write_padded(mut sink: impl Write, bytes: &[u8]) -> io::Result<()> {
    let length = bytes.len() as u64;
    let padding = length.next_multiple_of(DEFAULT_ALIGNMENT) - length;
    sink.write_all(bytes)?;
    io::copy(&mut io::repeat(0).take(padding), &mut sink).map(drop)
}

fn put_value(header: &mut Vec<u8>, value: &Value) {
    let mut start_array = |element: u32, length| {
        header.extend([kind::ARRAY, element].map(u32::to_le_bytes).as_flattened());
        put_length(header, length);
    };
    match value {
        Value::Bytes(bytes) => {
            start_array(kind::U8, bytes.len());
            header.extend(bytes);
        }
        Value::I32s(numbers) => {
            start_array(kind::I32, numbers.len());
            header.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
        }
        Value::F32s(numbers) => {
            start_array(kind::F32, numbers.len());
            header.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
        }
        Value::Texts(texts) => {
            start_array(kind::STRING, texts.len());
            texts.iter().for_each(|text| put_text(header, text));
        }
        Value::Bool(flag) => header.extend(kind::BOOL.to_le_bytes().into_iter().chain([u8::from(*flag)])),
        Value::U32(number) => header.extend([kind::U32.to_le_bytes(), number.to_le_bytes()].as_flattened()),
        Value::F32(number) => header.extend([kind::F32.to_le_bytes(), number.to_le_bytes()].as_flattened()),
        Value::Text(text) => {
            header.extend(kind::STRING.to_le_bytes());
            put_text(header, text);
        }
    }
}

fn put_text(header: &mut Vec<u8>, text: &str) {
    put_length(header, text.len());
    header.extend(text.as_bytes());
}

fn put_length(header: &mut Vec<u8>, length: usize) {
    header.extend((length as u64).to_le_bytes());
}
