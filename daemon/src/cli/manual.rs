//! The man pages and the shells' completions, from the command line's own description.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

pub fn write(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let whole = Cli::command();
    // Completions would offer the hidden commands too.
    let mut shown = clap::Command::new("numaserve")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    clap_mangen::generate_to(shown.clone(), folder)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut shown, "numaserve", folder)?;
    }
    Ok(())
}
