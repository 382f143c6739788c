//! SHA-256 as lower-case hexadecimal.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

pub fn of_bytes(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

pub fn of_stream(mut stream: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut stream, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}
