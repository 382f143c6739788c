//! Tells a lender and its siblings when another model has its cores, through a byte of a file that they map.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use tokio::sync::watch;

/// A replica that does not lend has no `path`.
pub async fn keep(path: Option<&PathBuf>, mut are_taken: watch::Receiver<bool>) -> Infallible {
    let mut write = async |path| {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        loop {
            file.write_all_at(&[u8::from(*are_taken.borrow_and_update())], 0)?;
            if are_taken.changed().await.is_err() {
                return std::io::Result::Ok(());
            }
        }
    };
    if let Some(path) = path
        && let Err(error) = write(path).await
    {
        tracing::warn!("a replica may lend cores that another model is using: {error}");
    }
    std::future::pending().await
}
