//! Progress on stderr: a line for each step, and a bar under it on a terminal.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{FileContext, Result};

pub fn say(step: &str) {
    // A closed stderr is no reason to give up on a model.
    let _ = writeln!(std::io::stderr(), "{step}");
}

pub fn bytes(step: &str, total: u64) -> ProgressBar {
    say(step);
    styled(ProgressBar::new(total), "{bar:40} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")
}

pub fn spinner(step: &str) -> ProgressBar {
    say(step);
    let spinner = styled(ProgressBar::new_spinner(), "{spinner} {elapsed}");
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is a constant");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Locks `path` until the result is dropped or the process dies, and says so if that means waiting.
pub fn wait_for_lock(path: &Path, holder: &str) -> Result<File> {
    let file = File::options().create(true).append(true).open(path).writing(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            say(&format!("Waiting for {holder}"));
            file.lock().writing(path)?;
        }
        Err(TryLockError::Error(error)) => return Err(error).writing(path),
    }
    Ok(file)
}
