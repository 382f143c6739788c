//! Reads a GGUF's header without trusting it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::tensor::{Tensor, is_foreign, measure_foreign};
use super::{DEFAULT_ALIGNMENT, MAGIC, kind};
use crate::error::{FileContext, ModelError, Result, refuse_placeholder};

const LONGEST_KEY: u64 = 65_535;
const LONGEST_TENSOR_NAME: u64 = 63;
const MOST_DIMENSIONS: u32 = 4;
/// Forks of llama.cpp number their own formats in the hundreds.
const FIRST_IMPOSSIBLE_FORMAT: u32 = 1 << 16;

/// What we use of a header whose tensors all lie inside its file.
pub struct Header {
    /// In the order of the file.
    pub tensors: Vec<Tensor>,
    /// Where it ends in the file.
    pub length: u64,
    pub alignment: u64,
    integers: HashMap<Vec<u8>, u64>,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let status = path.metadata().reading(path)?;
        // Opening a pipe would wait for a writer.
        if !status.is_file() {
            return Err(ModelError::permanent(format!("`{shown}` is not a regular file; name a .gguf file")));
        }
        let mut file = BufReader::new(File::open(path).reading(path)?);
        let start = file.fill_buf().reading(path)?;
        refuse_placeholder(path, start)?;
        if !start.starts_with(MAGIC) {
            return Err(ModelError::permanent(format!(
                "`{shown}` is not a GGUF file; name a .gguf file, or the folder of a safetensors checkpoint"
            )));
        }
        let size = status.len();
        Reader { file, size, left: size }.header().map_err(|flaw| match flaw {
            Flaw::Io(error) => ModelError::reading(path, &error),
            Flaw::Invalid(flaw) => ModelError::damaged(path, flaw),
            Flaw::Unknown(what) => ModelError::permanent(format!(
                "`{shown}` uses {what}, which numaserve cannot read; choose another GGUF of this model"
            )),
            Flaw::Truncated { needed } => ModelError::permanent(format!(
                "`{shown}` is truncated: it has {size} bytes and needs at least {needed}; \
                 delete it and download it again"
            )),
        })
    }

    /// The value of a key of an unsigned type.
    pub fn integer(&self, key: &str) -> Option<u64> {
        self.integers.get(key.as_bytes()).copied()
    }

    /// As [`Self::integer`], for a key that starts with the architecture's name.
    pub fn own_integer(&self, key: &str) -> Option<u64> {
        let is_it = |name: &[u8]| name.splitn(2, |&byte| byte == b'.').nth(1) == Some(key.as_bytes());
        self.integers.iter().find_map(|(name, &value)| is_it(name).then_some(value))
    }
}

enum Flaw {
    Io(io::Error),
    Invalid(&'static str),
    Unknown(String),
    Truncated { needed: u64 },
}

/// Every length is taken from `left` before it is used, so none can outgrow the file.
struct Reader {
    file: BufReader<File>,
    size: u64,
    left: u64,
}

impl Reader {
    fn header(mut self) -> Result<Header, Flaw> {
        self.skip(MAGIC.len() as u64)?;
        let version = self.u32()?;
        if !(2..=3).contains(&version) {
            return Err(Flaw::Unknown(format!("GGUF version {version}")));
        }
        let count = self.u64()?;
        let integers = self.metadata()?;
        let alignment = integers.get(&b"general.alignment"[..]).copied().unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(Flaw::Invalid("its alignment is not a power of two"));
        }
        let mut tensors = (0..count).map(|_| self.tensor()).collect::<Result<Vec<_>, _>>()?;
        if HashSet::<_>::from_iter(tensors.iter().map(|tensor| &tensor.name)).len() < tensors.len() {
            return Err(Flaw::Invalid("two tensors have one name"));
        }
        let length = self.size - self.left;
        if let Some(end) = tensors.iter().map(|tensor| tensor.offset + tensor.bytes).max() {
            let start = length.next_multiple_of(alignment);
            self.claim((start - length).saturating_add(end))?;
            measure_foreign(&mut tensors, self.size - start);
        }
        Ok(Header { tensors, length, alignment, integers })
    }

    fn metadata(&mut self) -> Result<HashMap<Vec<u8>, u64>, Flaw> {
        let mut keys = HashSet::new();
        let mut integers = HashMap::new();
        for _ in 0..self.u64()? {
            let key = self.name(LONGEST_KEY)?;
            if !keys.insert(key.clone()) {
                return Err(Flaw::Invalid("a key appears twice"));
            }
            integers.extend(self.value()?.map(|integer| (key, integer)));
        }
        Ok(integers)
    }

    /// Reads an unsigned integer, and skips anything else.
    fn value(&mut self) -> Result<Option<u64>, Flaw> {
        let (element, count) = match self.u32()? {
            kind::U16 => return Ok(Some(u16::from_le_bytes(self.array()?).into())),
            kind::U32 => return Ok(Some(self.u32()?.into())),
            kind::ARRAY => (self.u32()?, self.u64()?),
            single => (single, 1),
        };
        let width = match element {
            kind::U8 | kind::I8 | kind::BOOL => 1,
            kind::U16 | kind::I16 => 2,
            kind::U32 | kind::I32 | kind::F32 => 4,
            kind::U64 | kind::I64 | kind::F64 => 8,
            kind::STRING => {
                for _ in 0..count {
                    let length = self.u64()?;
                    self.skip(length)?;
                }
                return Ok(None);
            }
            _ => return Err(Flaw::Invalid("a key has an unknown type")),
        };
        self.skip(count.saturating_mul(width))?;
        Ok(None)
    }

    /// One in a foreign format gets the least size that it can have, a bit for each weight.
    fn tensor(&mut self) -> Result<Tensor, Flaw> {
        let (name, dimensions) = (self.name(LONGEST_TENSOR_NAME)?, self.u32()?);
        if dimensions > MOST_DIMENSIONS {
            return Err(Flaw::Invalid("a tensor has too many dimensions"));
        }
        let shape = (0..dimensions).map(|_| self.u64()).collect::<Result<Vec<_>, _>>()?;
        let row_length = shape.first().copied().unwrap_or(1);
        let elements = shape.into_iter().fold(1, u64::saturating_mul);
        let format_position = self.size - self.left;
        let (format, offset) = (self.u32()?, self.u64()?);
        let bytes = match format {
            FIRST_IMPOSSIBLE_FORMAT.. => return Err(Flaw::Invalid("a tensor has an impossible format")),
            _ if is_foreign(format) => Some(elements.div_ceil(8)),
            _ => numaserve_llama::tensor_bytes(format, elements),
        };
        let bytes = bytes.filter(|bytes| bytes.checked_add(offset).is_some());
        let bytes = bytes.ok_or(Flaw::Invalid("a tensor has an impossible size"))?;
        Ok(Tensor { name, format, row_length, elements, offset, bytes, format_position })
    }

    fn name(&mut self, longest: u64) -> Result<Vec<u8>, Flaw> {
        let length = self.u64()?;
        if length == 0 || length > longest {
            return Err(Flaw::Invalid("a name is empty or too long"));
        }
        self.claim(length)?;
        let mut name = Vec::new();
        self.file.by_ref().take(length).read_to_end(&mut name).map_err(Flaw::Io)?;
        Ok(name)
    }

    fn u32(&mut self) -> Result<u32, Flaw> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Flaw> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Flaw> {
        self.claim(N as u64)?;
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes).map_err(Flaw::Io)?;
        Ok(bytes)
    }

    fn skip(&mut self, bytes: u64) -> Result<(), Flaw> {
        self.claim(bytes)?;
        self.file.seek_relative(bytes.cast_signed()).map_err(Flaw::Io)
    }

    fn claim(&mut self, bytes: u64) -> Result<(), Flaw> {
        let needed = (self.size - self.left).saturating_add(bytes);
        self.left = self.left.checked_sub(bytes).ok_or(Flaw::Truncated { needed })?;
        Ok(())
    }
}
