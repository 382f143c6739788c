//! Models that are named by a Hugging Face repository.

mod cache;
mod choice;
mod client;
mod companions;
mod download;
mod listing;
mod retry;
mod stored;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use cache::RepositoryCache;
use choice::Choice;
pub use choice::Wanted;
use client::Client;
pub use companions::{heads, projector, projector_bytes};
use listing::{Listing, RemoteFile};
pub use stored::{Leftovers, repositories};

use crate::environment::Environment;
use crate::error::{FileContext, ModelError, Result};
use crate::import::{self, ImportPlan, Slot};
use crate::{GgufFiles, gguf};

pub fn resolve(repository: &str, wanted: Wanted, environment: &Environment) -> Result<PathBuf> {
    let request = Request::new(repository, wanted, environment)?;
    match request.find()? {
        Found::Cached(path, _) => Ok(path),
        Found::OnHub(client, listing) => request.download(&client, &listing),
    }
}

/// A checkpoint has no GGUF header to read, so it is downloaded and imported.
pub fn outline(repository: &str, wanted: Wanted, environment: &Environment) -> Result<GgufFiles> {
    let request = Request::new(repository, wanted, environment)?;
    let (client, listing) = match request.find()? {
        Found::Cached(path, _) => return GgufFiles::of(path),
        Found::OnHub(client, listing) => (client, listing),
    };
    let Choice::Gguf { first, rest } = choice::choose(repository, &listing, wanted)? else {
        return GgufFiles::of(request.download(&client, &listing)?);
    };
    let folder = tempfile::Builder::new().prefix("numaserve-").tempdir().writing(&std::env::temp_dir())?;
    let path = |name: &str| folder.path().join(name.rsplit('/').next().unwrap_or(name));
    for name in rest.iter().chain([&first]) {
        let file = request.listed(&listing, name)?;
        let fetch = || download::fetch_header(&client, &listing.commit, name, file, &path(name));
        retry::reconnecting(client.patience, fetch)?;
    }
    let files = GgufFiles::of(gguf::check(&path(&first))?)?;
    Ok(GgufFiles { outline_folder: Some(folder), ..files })
}

pub fn newest_stored(repository: &str, wanted: Wanted, environment: &Environment) -> Option<PathBuf> {
    let request = Request::new(repository, wanted, environment).ok()?;
    request.cache.saved_listings().iter().find_map(|listing| request.cached(listing))?.ok()
}

/// Gets what the cache lacks of the hub's present revision, and gives that revision.
pub fn update(repository: &str, wanted: Wanted, environment: &Environment) -> Result<String> {
    if environment.offline {
        return Err(ModelError::transient("an update asks the hub, and HF_HUB_OFFLINE is set; unset it"));
    }
    let request = Request::new(repository, wanted, environment)?;
    let (client, listing) = request.ask_hub(environment.patience)?;
    request.download(&client, &listing).map(|_| listing.commit)
}

enum Found {
    Cached(PathBuf, Listing),
    OnHub(Client, Listing),
}

struct Request<'a> {
    repository: &'a str,
    wanted: Wanted<'a>,
    environment: &'a Environment,
    cache: RepositoryCache,
}

impl<'a> Request<'a> {
    fn new(repository: &'a str, wanted: Wanted<'a>, environment: &'a Environment) -> Result<Self> {
        Ok(Self { repository, wanted, environment, cache: RepositoryCache::new(repository, environment)? })
    }

    fn find(&self) -> Result<Found> {
        let cached = |listing| Some(self.cached(&listing)?.map(|path| Found::Cached(path, listing)));
        if let Some(found) = self.cache.saved_listings().into_iter().find_map(cached) {
            return found;
        }
        // Another client may have filled the cache, and then a hub that is in trouble is not worth waiting for.
        let fallback = self.cache.listing_of_snapshot();
        let may_serve = fallback.as_ref().is_some_and(|listing| {
            match choice::choose(self.repository, listing, self.wanted) {
                Ok(Choice::Gguf { rest, .. }) => rest.iter().all(|part| self.cache.holds(listing, part)),
                choice => choice.is_ok(),
            }
        });
        match self.ask_hub(if may_serve { Duration::ZERO } else { self.environment.patience }) {
            Ok((client, listing)) => Ok(Found::OnHub(client, listing)),
            Err(error) => fallback.and_then(cached).ok_or(error)?,
        }
    }

    fn listed<'l>(&self, listing: &'l Listing, name: &str) -> Result<&'l RemoteFile> {
        listing.files.get(name).ok_or_else(|| {
            ModelError::permanent(format!(
                "`{}` lacks `{name}`; use another GGUF of this model",
                self.repository
            ))
        })
    }

    fn require_network(&self) -> Result<()> {
        if self.environment.offline {
            let quant = self.wanted.quant.map(|quant| format!(":{quant}")).unwrap_or_default();
            return Err(ModelError::transient(format!(
                "`{}{quant}` is not wholly in the cache and HF_HUB_OFFLINE is set; unset it to download the model",
                self.repository
            )));
        }
        Ok(())
    }

    fn ask_hub(&self, patience: Duration) -> Result<(Client, Listing)> {
        self.require_network()?;
        let client = Client::new(self.repository, self.environment);
        let listing = client.list(patience)?;
        Ok((client, listing))
    }

    /// The model, unless a file that it needs is not in the cache.
    fn cached(&self, listing: &Listing) -> Option<Result<PathBuf>> {
        let choice = choice::choose(self.repository, listing, self.wanted).ok()?;
        let mut complete = true;
        let found = self.assemble(listing, choice, |name| {
            complete = self.cache.holds(listing, name);
            if complete {
                Ok(())
            } else {
                Err(ModelError::transient(format!("`{name}` is not in the cache")))
            }
        });
        complete.then_some(found)
    }

    fn download(&self, client: &Client, listing: &Listing) -> Result<PathBuf> {
        let choice = choice::choose(self.repository, listing, self.wanted)?;
        self.cache.save_listing(listing)?;
        self.assemble(listing, choice, |name| self.fetch(client, listing, name))
    }

    fn fetch(&self, client: &Client, listing: &Listing, name: &str) -> Result<()> {
        if self.cache.holds(listing, name) {
            return Ok(());
        }
        self.require_network()?;
        download::fetch(client, &self.cache, &listing.commit, name, self.listed(listing, name)?)
    }

    /// Makes the model from the files that `need` puts into the snapshot.
    fn assemble(
        &self,
        listing: &Listing,
        choice: Choice,
        mut need: impl FnMut(&str) -> Result<()>,
    ) -> Result<PathBuf> {
        let snapshot = self.cache.snapshot(&listing.commit);
        if let Choice::Gguf { first, rest } = choice {
            need(&first)?;
            rest.iter().try_for_each(|part| need(part))?;
            return gguf::check(&snapshot.join(first));
        }
        // An import from what may be a part of a repository must not pass for one from all of it.
        let revision = format!("{}{}", listing.commit, if listing.whole { "" } else { " unlisted" });
        let slot = Slot::new(self.environment, self.repository, &revision, self.wanted.quant)?;
        if let Some(path) = slot.stored() {
            return Ok(path);
        }
        // Whatever can be refused is refused before the weights are downloaded.
        need(import::CONFIG)?;
        import::check_config(&snapshot)?;
        let listed = import::descriptions(&snapshot).filter(|name| listing.files.contains_key(*name));
        let presumed = if listing.whole { Vec::new() } else { import::usual_descriptions(&snapshot) };
        listed.chain(presumed).try_for_each(&mut need)?;
        let plan = ImportPlan::read(&snapshot, self.repository, &slot)?;
        import::shard_names(&snapshot)?.iter().try_for_each(|shard| need(shard))?;
        plan.import(&slot)
    }
}
