//! `numaserve models`: what has been downloaded and imported.

use clap::{Args, Subcommand};
use numaserve_models::{Removal, Store, StoredModel, Update, Use};
use serde_json::json;

use crate::display::{size, table};
use crate::error::Error;

/// As Git shortens a commit.
const REVISION_DIGITS: usize = 7;

#[derive(Args)]
pub struct ModelsArguments {
    #[command(subcommand)]
    action: Action,
    /// Print the answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show the models that numaserve has stored for this user
    List,
    /// Delete a stored model, unless a running daemon uses it
    Remove {
        /// NAME[:QUANT], as `list` shows them
        model: String,
    },
    /// Fetch newer revisions from the hub, and delete the older ones
    Update {
        /// NAME[:QUANT] [default: all]
        model: Option<String>,
    },
}

pub fn models(ModelsArguments { action, json }: ModelsArguments) -> Result<String, Error> {
    let store = Store::of_this_user();
    let (value, text) = match action {
        Action::List => store.list().map(|models| (json!({"models": models}), list(&models))),
        Action::Remove { model } => store.remove(&model).map(|removal| (json!(removal), removed(&removal))),
        Action::Update { model } => {
            store.update(model.as_deref()).map(|updates| (json!({"models": updates}), updated(&updates)))
        }
    }?;
    Ok(if json { format!("{value:#}") } else { text })
}

fn list(models: &[StoredModel]) -> String {
    if models.is_empty() {
        return "No model is stored; `numaserve pull MODEL` fetches one.".into();
    }
    let row = |model: &StoredModel| {
        let usage = match model.usage {
            Some(Use::Loaded) => "loaded",
            Some(Use::Served) => "served",
            None => "-",
        };
        let revision = format!("{:.REVISION_DIGITS$}", model.revision.as_deref().unwrap_or("-"));
        vec![
            model.name.clone(),
            model.quantization.clone(),
            revision,
            size(model.bytes),
            size(model.other_bytes),
            usage.into(),
        ]
    };
    let heading = ["NAME", "QUANT", "REVISION", "SIZE", "OTHER FILES", "USE"].map(String::from).into();
    table(std::iter::once(heading).chain(models.iter().map(row)))
}

fn removed(Removal { freed_bytes, kept }: &Removal) -> String {
    let kept = kept.iter().map(|path| {
        format!("\nKept, since numaserve has no record of downloading it alone: {}", path.display())
    });
    format!("Freed {}.{}", size(*freed_bytes), String::from_iter(kept))
}

fn updated(updates: &[Update]) -> String {
    let line = |Update { model, revision, is_new, freed_bytes, needs_reload }: &Update| {
        let state = if *is_new { "is now" } else { "was already" };
        let older = match freed_bytes {
            _ if *needs_reload => {
                "; a daemon still uses an older revision: reload it, and update again to delete that".into()
            }
            0 => String::new(),
            _ => format!("; freed {}", size(*freed_bytes)),
        };
        format!("{model} {state} at {revision:.REVISION_DIGITS$}{older}.\n")
    };
    if updates.is_empty() {
        "No stored model is from the hub.".into()
    } else {
        updates.iter().map(line).collect()
    }
}
