use std::fs::File;
use std::time::{Duration, SystemTime};

use super::*;
use crate::testing::{COMMIT, Checkpoint, Home, MockHub, assert_refused, environment, gguf, gguf_part};

const NEWER: &str = "fedcba9876543210fedcba9876543210fedcba98";
const SNAPSHOTS: &str = ".cache/huggingface/hub/models--org--repo/snapshots";

fn store(home: &Home, hub: &MockHub) -> Store {
    Store(environment(&[("HF_ENDPOINT", &hub.endpoint)], home.path("")))
}

/// Each `seed` gives other bytes.
fn model(seed: u8) -> Vec<u8> {
    let mut bytes = gguf();
    *bytes.last_mut().unwrap() = seed;
    bytes
}

fn listed(store: &Store) -> Vec<String> {
    let line =
        |model: &StoredModel| format!("{} {:.4}", model.source(), model.revision.as_deref().unwrap_or("-"));
    store.list().unwrap().iter().map(line).collect()
}

fn blobs(home: &Home) -> usize {
    home.path(SNAPSHOTS).with_file_name("blobs").read_dir().unwrap().count()
}

#[test]
fn downloads_and_imports_are_listed_and_other_files_are_not() {
    let parts =
        [("a-Q8_0-00001-of-00002.gguf", gguf_part(0, 2)), ("a-Q8_0-00002-of-00002.gguf", gguf_part(1, 2))];
    let others = [("a-UD-Q4_0.gguf", model(1)), ("a-Q4_0.gguf", model(2))];
    let (home, hub) = (Home::new(), MockHub::new(parts.into_iter().chain(others)));
    ["org/repo:Q8_0", "org/repo:UD-Q4_0"].iter().for_each(|name| drop(home.pull(name, &hub).unwrap()));
    Checkpoint::llama().save(&home);
    home.resolve_local("tiny:Q4_0").unwrap();
    home.write(".cache/numaserve/imports/v1/mine-0123456789abcdef-Q8_0.gguf", gguf());
    let store = store(&home, &hub);
    assert_eq!(listed(&store), ["org/repo:Q8_0 0123", "org/repo:UD-Q4_0 0123", "tiny:Q4_0 -"]);
    assert_eq!(store.list().unwrap()[0].bytes, 2 * gguf().len() as u64);
    assert_refused(store.remove("mine"), "stored no model");
    assert_refused(store.remove("org/repo"), "several quantizations");
    assert_refused(store.update(Some("tiny")), "no revision on the hub");
    assert!(store.remove("TINY").unwrap().freed_bytes > 0 && home.path("tiny/config.json").exists());
    assert_eq!(listed(&store).len(), 2);
}

#[test]
fn a_checkpoint_goes_with_its_last_import() {
    let (home, hub) = (Home::new(), MockHub::new(Checkpoint::llama().files()));
    let [first, second] = ["org/repo", "org/repo:Q4_0"].map(|name| home.pull(name, &hub).unwrap());
    let (store, downloaded) = (store(&home, &hub), blobs(&home));
    store.remove("org/repo:q8_0").unwrap();
    assert_eq!((first.exists(), second.exists(), blobs(&home)), (false, true, downloaded));
    let StoredModel { bytes, other_bytes, .. } = store.list().unwrap().remove(0);
    assert_eq!(store.remove("org/repo").unwrap().freed_bytes, bytes + other_bytes);
    assert_eq!((listed(&store).len(), blobs(&home)), (0, 0));
    assert_eq!(home.pull("org/repo", &hub).unwrap(), first, "it can be had again");
}

#[test]
fn what_a_daemon_uses_is_not_removed() {
    let (home, hub) = (Home::new(), MockHub::new([("a-Q4_K_M.gguf", gguf())]));
    let (path, store) = (home.pull("org/repo", &hub).unwrap(), store(&home, &hub));
    for usage in [Use::Served, Use::Loaded] {
        let file = File::open(&path).unwrap();
        usage.mark(&file).unwrap();
        assert_refused(store.remove("org/repo"), "a running daemon uses");
        assert_eq!(store.list().unwrap()[0].usage, Some(usage));
    }
    assert!(store.remove("org/repo").is_ok() && !path.is_symlink());
}

#[test]
fn what_another_client_downloaded_or_shares_is_not_removed() {
    let changes: [fn(&Home, &Path); 4] = [
        |_, path| {
            File::open(path).unwrap().set_modified(SystemTime::now() + Duration::from_secs(60)).unwrap()
        },
        |home, _| {
            std::fs::remove_dir_all(home.path(".cache/numaserve/downloads/v1/models--org--repo")).unwrap()
        },
        |home, path| {
            let other =
                home.write(&format!("{SNAPSHOTS}/{NEWER}/README.md"), "").with_file_name("a-Q4_K_M.gguf");
            std::os::unix::fs::symlink(path.read_link().unwrap(), other).unwrap();
        },
        |_, path| std::fs::remove_file(path).and_then(|()| std::fs::write(path, gguf())).unwrap(),
    ];
    for change in changes {
        let (home, hub) = (Home::new(), MockHub::new([("a-Q4_K_M.gguf", gguf())]));
        let path = home.pull("org/repo", &hub).unwrap();
        change(&home, &path);
        let Removal { freed_bytes, kept } = store(&home, &hub).remove("org/repo").unwrap();
        assert!(freed_bytes == 0 && path.exists() && kept == [path]);
    }
}

#[test]
fn version_1_of_a_receipt_makes_a_blob_ours() {
    let (home, hub) = (Home::new(), MockHub::new([("a-Q4_K_M.gguf", gguf())]));
    let blob = home.pull("org/repo", &hub).unwrap().canonicalize().unwrap();
    std::fs::remove_dir_all(home.path(".cache/numaserve/downloads")).unwrap();
    home.write(
        &format!(".cache/numaserve/downloads/v1/models--org--repo/{}", crate::digest::of_bytes(gguf())),
        "",
    );
    store(&home, &hub).remove("org/repo").unwrap();
    assert!(!blob.exists());
}

#[test]
fn an_update_replaces_the_old_revision_once_no_daemon_uses_it() {
    let (home, hub) =
        (Home::new(), MockHub::new([("a-Q4_K_M.gguf", model(1)), ("mmproj-F16.gguf", model(2))]));
    let (old, store) = (home.pull("org/repo", &hub).unwrap(), store(&home, &hub));
    "org/repo".parse::<ModelSource>().unwrap().projector_in(&store.0).unwrap();
    let update = || {
        store
            .update(None)
            .map(|mut all| all.remove(0))
            .map(|one| (one.revision, one.is_new, one.needs_reload))
    };
    assert_eq!(update().unwrap(), (COMMIT.into(), false, false));

    hub.state().commit = NEWER;
    hub.state().files.insert("a-Q4_K_M.gguf".into(), model(3));
    let held = File::open(&old).unwrap();
    Use::Served.mark(&held).unwrap();
    assert_eq!(update().unwrap(), (NEWER.into(), true, true));
    assert_eq!(listed(&store), ["org/repo:Q4_K_M fedc", "org/repo:Q4_K_M 0123"]);
    drop(held);
    assert_eq!(update().unwrap(), (NEWER.into(), false, false));
    let new = home.resolve_offline("org/repo").unwrap();
    assert_eq!((std::fs::read(&new).unwrap(), blobs(&home)), (model(3), 2));
    assert!(new.with_file_name("mmproj-F16.gguf").exists() && !old.exists());
}

#[test]
fn a_download_in_progress_outlasts_the_removal_of_another_quantization() {
    let files = [
        ("a-Q8_0-00001-of-00002.gguf", gguf_part(0, 2)),
        ("a-Q8_0-00002-of-00002.gguf", gguf_part(1, 2)),
        ("a-Q4_0.gguf", model(1)),
    ];
    let (home, hub) = (Home::new(), MockHub::new(files));
    let [_, first_part] = ["org/repo:Q4_0", "org/repo:Q8_0"].map(|name| home.pull(name, &hub).unwrap());
    let second = first_part.with_file_name("a-Q8_0-00002-of-00002.gguf").canonicalize().unwrap();
    std::fs::rename(&second, second.with_extension("incomplete")).unwrap();
    store(&home, &hub).remove("org/repo:Q4_0").unwrap();
    assert!(first_part.exists() && blobs(&home) == 2);
}
