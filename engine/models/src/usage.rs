//! How a daemon tells other processes that it uses a file: by a shared lock, which ends with it however it ends.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, flock};
use serde::Serialize;

/// Each has a byte of the file that stands for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Use {
    /// A daemon may load it at any time.
    Served,
    Loaded,
}

impl Use {
    /// Until `file` and all its duplicates are closed.
    pub fn mark(self, file: &File) -> io::Result<()> {
        Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&self.lock(libc::F_RDLCK))).map(drop)?)
    }

    pub(crate) fn of(path: &Path) -> io::Result<Option<Self>> {
        let file = File::open(path)?;
        for usage in [Self::Loaded, Self::Served] {
            let mut obstacle = usage.lock(libc::F_WRLCK);
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut obstacle))?;
            if i32::from(obstacle.l_type) != libc::F_UNLCK {
                return Ok(Some(usage));
            }
        }
        Ok(None)
    }

    fn lock(self, kind: i32) -> flock {
        let l_type = kind.try_into().expect("there are three kinds");
        flock { l_type, l_whence: 0, l_start: self as i64, l_len: 1, l_pid: 0 }
    }
}
