//! What the prompt cache restores is what was computed, whatever happens to its memory and its files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::cached::*;
use crate::support::*;
use numaserve_llama::{Model, Token};
use numaserve_protocol::DiskSpec;
use numaserve_worker::divergence;
use tempfile::TempDir;

/// Plain attention, a sliding window, recurrent layers beside attention, and recurrent layers alone.
const KINDS: [&str; 4] = ["llama", "gpt-oss", "qwen35", "rwkv6qwen2"];

fn tiny(name: &str) -> Model {
    load_with_best_kernels(&generated(&format!("tiny-models/{name}.gguf")))
}

fn folder(bytes: u64) -> (TempDir, DiskSpec) {
    let folder = tempfile::tempdir().unwrap();
    let spec = DiskSpec { folder: folder.path().into(), bytes };
    (folder, spec)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.join("prompts-v1")).unwrap().map(|file| file.unwrap().path());
    files.filter(|path| !path.ends_with("ledger")).collect()
}

/// A prompt of 200 tokens, its answer of 10, and the next turn.
fn conversation(model: &Model, seed: u64) -> Vec<Token> {
    random_tokens(model, seed, 240)
}

fn first_turn(cached: &mut Cached, conversation: &[Token]) -> usize {
    cached.answer(&marked(&conversation[..200], 0), &conversation[200..210])
}

fn assert_agrees_with_cold(model: &Model, prompt: &[Token], logits: &[f32], label: &str) {
    let cold = Cached::new(model, 0, None).prefill(prompt).1;
    let unrelated = Cached::new(model, 0, None)
        .prefill(&[&random_tokens(model, 99, 50), &prompt[prompt.len() - 1..]].concat())
        .1;
    let [own, unrelated] =
        [logits, &unrelated].map(|other| divergence(&cold, other, model.vocabulary_size()));
    assert!(own < unrelated / 10.0, "{label}: {own}, where another prompt gives {unrelated}");
}

#[test]
fn every_architecture_goes_on_bit_for_bit_from_memory_and_from_disk() {
    let _cores = cores();
    let files = fs::read_dir(generated("tiny-models")).unwrap().map(|file| file.unwrap().path());
    let paths: Vec<_> = files.filter(|path| path.extension().is_some_and(|kind| kind == "gguf")).collect();
    assert!(paths.len() >= 22);
    for path in paths {
        let (model, (_folder, disk)) = (load_with_best_kernels(&path), folder(AMPLE));
        let (own, other) = (conversation(&model, 1), conversation(&model, 2));
        let next_turn = |steps: &dyn Fn(&mut Cached), disk| {
            let mut cached = Cached::new(&model, AMPLE, disk);
            steps(&mut cached);
            cached.prefill(&own)
        };
        let undisturbed = next_turn(&|cached| _ = first_turn(cached, &own), None);
        let interleaved =
            next_turn(&|cached| _ = [&own, &other].map(|tokens| first_turn(cached, tokens)), None);
        first_turn(&mut Cached::new(&model, AMPLE, Some(&disk)), &own);
        let restarted = next_turn(&|_| {}, Some(&disk));
        let name = path.display();
        assert_eq!([undisturbed.0, interleaved.0, restarted.0], [210; 3], "{name}");
        assert!(interleaved == restarted, "{name}");
        // A window's cells come back in another order, and sums follow the cells.
        let error = divergence(&undisturbed.1, &restarted.1, model.vocabulary_size());
        assert!(
            undisturbed == restarted || model.sliding_window().is_some() && error < 1e-3,
            "{name}: {error}"
        );
    }
}

#[test]
fn a_system_prompt_is_computed_once_and_only_within_its_scope() {
    let _cores = cores();
    for name in KINDS {
        let (model, (_folder, disk)) = (tiny(name), folder(AMPLE));
        let chat =
            |seed| marked(&[random_tokens(&model, 0, 150), random_tokens(&model, seed, 40)].concat(), 150);
        let mut cached = Cached::new(&model, AMPLE, Some(&disk));
        let reused = [("a", 1), ("a", 2), ("b", 2), ("a", 3), ("b", 1)]
            .map(|(scope, seed)| cached.prefill_in(scope, &chat(seed)).0);
        assert_eq!(reused, [0, 150, 0, 150, 150], "{name}");
        drop(cached);
        assert_eq!(
            Cached::named("another", &model, AMPLE, Some(&disk)).prefill_in("a", &chat(1)).0,
            0,
            "{name}"
        );
    }
}

#[test]
fn a_checkpoint_is_put_where_prompts_were_seen_to_part() {
    let (_cores, model) = (cores(), tiny("qwen35"));
    let mut cached = Cached::new(&model, AMPLE, None);
    let reused = [1, 2, 3].map(|seed| {
        cached.prefill(&[random_tokens(&model, 0, 300), random_tokens(&model, seed, 40)].concat()).0
    });
    assert_eq!(reused, [0, 0, 300]);
}

#[test]
fn a_damaged_or_foreign_file_is_a_miss_and_is_written_again() {
    let _cores = cores();
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 5] = [
        |file, _| *file.last_mut().unwrap() ^= 1,
        |file, _| file.truncate(file.len() / 2),
        |file, _| file.clear(),
        |file, _| file[7] = b'2',
        |file, other| *file = other.into(),
    ];
    for name in KINDS {
        let (model, (folder, disk)) = (tiny(name), folder(AMPLE));
        let (own, mut misses) = (conversation(&model, 1), 0);
        first_turn(&mut Cached::new(&model, AMPLE, Some(&disk)), &own);
        let saved: Vec<_> =
            entries(folder.path()).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
        for (index, damage) in (0..saved.len()).flat_map(|index| damages.map(|damage| (index, damage))) {
            fs::remove_dir_all(folder.path().join("prompts-v1")).unwrap();
            fs::create_dir(folder.path().join("prompts-v1")).unwrap();
            saved.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
            let mut bytes = saved[index].0.clone();
            damage(&mut bytes, &saved[(index + 1) % saved.len()].0);
            fs::write(&saved[index].1, bytes).unwrap();
            let (reused, logits) = Cached::new(&model, AMPLE, Some(&disk)).prefill(&own);
            assert_agrees_with_cold(&model, &own, &logits, name);
            misses += usize::from(reused < 210);
            assert_eq!(Cached::new(&model, AMPLE, Some(&disk)).prefill(&own).0, 232, "{name}");
        }
        // All but the end before the answer are needed.
        assert!(misses >= (saved.len() - 1) * damages.len(), "{name}: {misses} of {}", saved.len());
    }
}

#[test]
fn random_conversations_under_tight_budgets_agree_with_cold_runs() {
    let (_cores, mut rng) = (cores(), fastrand::Rng::with_seed(5));
    for name in KINDS {
        let model = tiny(name);
        let mut measure = Cached::new(&model, AMPLE, None);
        first_turn(&mut measure, &conversation(&model, 1));
        let one = measure.sequence.cache_report().bytes;
        drop(measure);
        for (budget, disk_bytes) in [(0, 0), (one / 2, 4 * one), (one, 0), (3 * one, 2 * one)] {
            let (folder, disk) = folder(disk_bytes);
            let mut cached = Cached::new(&model, budget, Some(&disk).filter(|_| disk_bytes > 0));
            let (mut chats, mut answers) = (vec![random_tokens(&model, 0, 100); 3], Vec::new());
            for _ in 0..20 {
                let chat = &mut chats[rng.usize(..3)];
                if chat.len() > 500 || rng.u8(..4) == 0 {
                    chat.truncate(rng.usize(..chat.len()));
                }
                chat.extend(random_tokens(&model, rng.u64(..), rng.usize(1..150)));
                let (reused, logits) = cached.prefill_in("", &marked(chat, 100));
                cached.sequence.finish();
                answers.push((chat.clone(), reused, logits));
                assert!(cached.sequence.cache_report().bytes <= budget);
            }
            cached.prefill(&[1]);
            drop(cached);
            if disk_bytes > 0 {
                let files =
                    Vec::from_iter(entries(folder.path()).iter().map(|path| fs::metadata(path).unwrap()));
                assert!((1..=disk_bytes).contains(&files.iter().map(fs::Metadata::len).sum()), "{name}");
                assert!(files.iter().all(|file| file.permissions().mode() & 0o777 == 0o600));
            }
            assert!(answers.iter().any(|&(_, reused, _)| reused > 0), "{name} in {budget}");
            for (chat, reused, logits) in answers {
                assert_agrees_with_cold(
                    &model,
                    &chat,
                    &logits,
                    &format!("{name} in {budget} after {reused}"),
                );
            }
        }
    }
}

#[test]
fn a_busy_conversations_old_checkpoints_do_not_push_out_an_idle_one() {
    let (_cores, model) = (cores(), tiny("rwkv6qwen2"));
    let (idle, busy) = (conversation(&model, 1), random_tokens(&model, 2, 900));
    let mut measure = Cached::new(&model, AMPLE, None);
    first_turn(&mut measure, &idle);
    let mut cached = Cached::new(&model, 3 * measure.sequence.cache_report().bytes, None);
    drop(measure);
    first_turn(&mut cached, &idle);
    for length in (40..800).step_by(40) {
        cached.answer(&marked(&busy[..length], 0), &busy[length..length + 10]);
    }
    assert_eq!(cached.prefill(&idle).0, 210);
}

#[test]
fn version_1_on_disk_opens_whole() {
    let (_cores, model, (folder, disk)) = (cores(), tiny("lfm2"), folder(AMPLE));
    let prompt = Vec::from_iter(10..90);
    fs::create_dir(folder.path().join("prompts-v1")).unwrap();
    for file in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")) {
        fs::copy(&file, folder.path().join("prompts-v1").join(file.file_name().unwrap())).unwrap();
    }
    let (reused, logits) = Cached::new(&model, AMPLE, Some(&disk)).prefill(&prompt);
    assert_eq!(reused, 72);
    assert_agrees_with_cold(&model, &prompt, &logits, "the fixture");
}
