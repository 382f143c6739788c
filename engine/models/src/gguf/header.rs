//! Reads a GGUF's header without trusting it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use super::{DEFAULT_ALIGNMENT, MAGIC, kind};
use crate::error::{FileContext, ModelError, Result};
use crate::local::refuse_placeholder;

const LONGEST_KEY: u64 = 65_535;
const LONGEST_TENSOR_NAME: u64 = 63;
const MOST_DIMENSIONS: u32 = 4;

/// What we use of a header whose tensors all lie inside its file.
pub struct Header {
    /// The bytes of each, by name.
    pub tensors: HashMap<Vec<u8>, u64>,
    /// Where it ends in the file.
    pub length: u64,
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
        let mut header = Header { integers: self.metadata()?, tensors: HashMap::new(), length: 0 };
        let alignment = header.integer("general.alignment").unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(Flaw::Invalid("its alignment is not a power of two"));
        }
        let mut data_bytes = 0;
        for _ in 0..count {
            let (name, span) = (self.name(LONGEST_TENSOR_NAME)?, self.tensor_span()?);
            if header.tensors.insert(name, span.end - span.start).is_some() {
                return Err(Flaw::Invalid("two tensors have one name"));
            }
            data_bytes = span.end.max(data_bytes);
        }
        header.length = self.size - self.left;
        if count > 0 {
            let padding = header.length.next_multiple_of(alignment) - header.length;
            self.claim(padding.saturating_add(data_bytes))?;
        }
        Ok(header)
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

    /// Where a tensor lies, counted from the start of the data.
    fn tensor_span(&mut self) -> Result<Range<u64>, Flaw> {
        let dimensions = self.u32()?;
        if dimensions > MOST_DIMENSIONS {
            return Err(Flaw::Invalid("a tensor has too many dimensions"));
        }
        let mut elements = 1u64;
        for _ in 0..dimensions {
            elements = elements.saturating_mul(self.u64()?);
        }
        let (format, offset) = (self.u32()?, self.u64()?);
        if numaserve_llama::tensor_bytes(format, 0).is_none() {
            return Err(Flaw::Unknown(format!("tensor format {format}")));
        }
        let end = numaserve_llama::tensor_bytes(format, elements).and_then(|bytes| bytes.checked_add(offset));
        end.map(|end| offset..end).ok_or(Flaw::Invalid("a tensor has an impossible size"))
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
