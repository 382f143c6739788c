//! What the cache holds of one repository, and which of its files go with which model.

use std::collections::BTreeSet;
use std::path::PathBuf;

use numaserve_llama::Quantization;

use super::cache::RepositoryCache;
use super::choice::{self, Choice, Wanted};
use super::listing::Listing;
use crate::environment::Environment;
use crate::error::Result;
use crate::gguf::{self, Part};
use crate::import::Slot;

pub struct Repository {
    pub name: String,
    cache: RepositoryCache,
    listings: Vec<Listing>,
    /// The newest revision's first.
    pub models: Vec<Held>,
}

/// One quantization at one revision.
pub struct Held {
    pub quantization: String,
    pub revision: String,
    pub paths: Vec<PathBuf>,
    /// The repository's files that it consists of. An import has none.
    names: Vec<String>,
}

/// What has to be deleted for some models to be gone.
#[derive(Default)]
pub struct Leftovers {
    pub data: Vec<PathBuf>,
    /// Links to the data, and records of it.
    pub traces: Vec<PathBuf>,
    /// Files that we did not download.
    pub foreign: Vec<PathBuf>,
}

pub fn repositories(environment: &Environment) -> Result<Vec<Repository>> {
    let read = |name: String| {
        let cache = RepositoryCache::new(&name, environment)?;
        let (listings, mut models) = (cache.saved_listings(), Vec::new());
        for listing in &listings {
            models.extend(downloads(&name, &cache, listing));
            for mix in Quantization::ALL {
                let import = Slot::new(environment, &name, &listing.commit, Some(mix.name))?.stored();
                let (quantization, revision) = (mix.name.into(), listing.commit.clone());
                models.extend(import.map(|path| Held {
                    quantization,
                    revision,
                    paths: vec![path],
                    names: Vec::new(),
                }));
            }
        }
        Ok(Repository { name, cache, listings, models })
    };
    RepositoryCache::repositories(environment)?.into_iter().map(read).collect()
}

fn downloads(repository: &str, cache: &RepositoryCache, listing: &Listing) -> Vec<Held> {
    let is_servable = |name: &&String| {
        gguf::is_model_name(name) || gguf::is_drafter_name(name) && !gguf::is_heads_name(name)
    };
    let held = |first: &String| {
        let names = Part::of(first).map_or_else(|| vec![first.clone()], |part| part.all_names().collect());
        let is_whole = names[0] == *first && names.iter().all(|name| cache.holds(listing, name));
        is_whole.then(|| Held {
            quantization: shortest_label(repository, listing, first).into(),
            revision: listing.commit.clone(),
            paths: names.iter().map(|name| cache.snapshot(&listing.commit).join(name)).collect(),
            names,
        })
    };
    listing.files.keys().filter(is_servable).filter_map(held).collect()
}

/// The shortest end of a file's name that chooses it, when put after a colon.
fn shortest_label<'a>(repository: &str, listing: &Listing, name: &'a str) -> &'a str {
    let stem = gguf::model_stem(name);
    let chooses_it = |label: &&str| {
        let choice = choice::choose(repository, listing, Wanted { quant: Some(label), is_draft: false });
        matches!(choice, Ok(Choice::Gguf { first, .. }) if first == name)
    };
    stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]).find(chooses_it).unwrap_or(stem)
}

impl Repository {
    /// The bytes of a revision's other files: a checkpoint, a projector, prediction heads.
    pub fn bytes_beside(&self, revision: &str) -> u64 {
        let listings = self.listings.iter().filter(|listing| listing.commit == revision);
        let files = listings
            .flat_map(|listing| listing.files.iter().filter(|(name, _)| self.cache.holds(listing, name)));
        files.filter(|(name, _)| self.users(revision, name).next().is_none()).map(|(_, file)| file.size).sum()
    }

    /// A revision's other files go with its last model.
    pub fn leftovers(&self, goes: impl Fn(&Held) -> bool) -> Leftovers {
        let stays = |listing: &Listing, name: &str| {
            let mut of_revision = self.models.iter().filter(|model| model.revision == listing.commit);
            match self.users(&listing.commit, name).next() {
                Some(model) => !goes(model),
                // It may be a part of a model that is being downloaded.
                None if gguf::is_model_name(name) => true,
                None => of_revision.clone().next().is_none() || of_revision.any(|model| !goes(model)),
            }
        };
        let files =
            || self.listings.iter().flat_map(|listing| listing.files.iter().map(move |file| (listing, file)));
        let is_needed = |&(listing, (name, _)): &(&Listing, (&String, _))| {
            stays(listing, name) && self.cache.holds(listing, name)
        };
        let needed = BTreeSet::from_iter(files().filter(is_needed).map(|(_, (_, file))| &file.blob));
        let commits = Vec::from_iter(self.listings.iter().map(|listing| listing.commit.as_str()));

        let imports = self.models.iter().filter(|model| goes(model) && model.names.is_empty());
        let mut found = Leftovers {
            data: imports.flat_map(|model| model.paths.clone()).collect(),
            ..Leftovers::default()
        };
        for (listing, (name, file)) in files().filter(|(listing, (name, _))| !stays(listing, name)) {
            let link = self.cache.snapshot(&listing.commit).join(name);
            if !self.cache.owns(file, name, &commits) || link.exists() && !link.is_symlink() {
                found.foreign.extend(link.exists().then_some(link));
                continue;
            }
            found.traces.push(link);
            if !needed.contains(&file.blob) {
                found.data.extend(Some(self.cache.blob(file)).filter(|path| path.exists()));
                found.traces.push(self.cache.receipt(file));
            }
        }
        found.data.sort();
        found.data.dedup();
        found
    }

    fn users(&self, revision: &str, name: &str) -> impl Iterator<Item = &Held> {
        self.models
            .iter()
            .filter(move |model| model.revision == revision && model.names.iter().any(|own| own == name))
    }
}
