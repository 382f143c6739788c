//! Another project's `llama-server`, and how to start it on equal terms.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use numaserve_protocol::Threads;

use crate::process::Process;
use crate::{BenchError, Host, Settings};

const REQUIRED_FLAGS: [&str; 5] = ["--model", "--host", "--port", "--threads", "--ctx-size"];
/// ik_llama.cpp's repacking, which helps some models and hurts others.
const REPACK: &str = "-rtr";

/// Flags differ between forks and between versions, so they are chosen from the binary's `--help`.
pub struct Peer {
    path: PathBuf,
    help: String,
}

impl Peer {
    pub fn ask(host: &dyn Host, path: PathBuf) -> Result<Self, BenchError> {
        // A bare name is looked up in PATH.
        let path =
            if path.components().count() > 1 { std::path::absolute(&path).unwrap_or(path) } else { path };
        let mut command = Command::new(&path);
        command.arg("--help");
        let help = match Process::start(host, command).and_then(|mut process| process.output()) {
            Ok(help) => help,
            Err(error) => return Err(BenchError::NotAPeer { path, problem: error.to_string() }),
        };
        let peer = Self { path, help };
        match REQUIRED_FLAGS.into_iter().find(|flag| !peer.lists(flag)) {
            Some(flag) => {
                Err(BenchError::NotAPeer { path: peer.path, problem: format!("its --help lists no {flag}") })
            }
            None => Ok(peer),
        }
    }

    /// The extra flag of each setting that is worth a place in the race.
    pub(crate) fn variants(&self) -> impl Iterator<Item = Option<&'static str>> {
        std::iter::once(None).chain(self.lists(REPACK).then_some(Some(REPACK)))
    }

    pub(crate) fn command(&self, settings: &Settings, port: u16) -> Command {
        let mut command = Command::new(&self.path);
        command.arg("--model").arg(&settings.model);
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(self.flags(&settings.threads, settings.context()));
        // A build with OpenMP takes its pinning from here.
        let Threads { prefill, decode } = &settings.threads;
        let decode_first = decode.iter().chain(prefill.iter().filter(|cpu| !decode.contains(cpu)));
        let places: Vec<_> = decode_first.map(|cpu| format!("{{{cpu}}}")).collect();
        command.env("OMP_PLACES", places.join(",")).env("OMP_PROC_BIND", "close");
        command
    }

    fn flags(&self, threads: &Threads, context: usize) -> Vec<String> {
        let [decode, prefill, context] =
            [threads.decode.len(), threads.prefill.len(), context].map(|n| n.to_string());
        let [decode_mask, prefill_mask] =
            [&threads.decode, &threads.prefill].map(|cpus| hexadecimal_mask(cpus));
        // It was a switch before it took a value.
        let takes_value = self.entry("--flash-attn").is_some_and(|entry| entry.contains("on|off"));
        let wanted: [&[&str]; 15] = [
            &["--threads", &decode],
            &["--threads-batch", &prefill],
            &["--cpu-mask", &decode_mask, "--cpu-strict", "1"],
            &["--cpu-mask-batch", &prefill_mask, "--cpu-strict-batch", "1"],
            &["--ctx-size", &context],
            &["--parallel", "1"],
            &["--ubatch-size", "512"],
            if takes_value { &["--flash-attn", "on"] } else { &["--flash-attn"] },
            &["--cache-type-k", "f16"],
            &["--cache-type-v", "f16"],
            if self.lists("--load-mode") { &["--load-mode", "none"] } else { &["--no-mmap"] },
            &["--gpu-layers", "0"],
            &["--cache-ram", "0"],
            &["--ctx-checkpoints", "0"],
            &["--no-context-shift"],
        ];
        wanted.into_iter().filter(|words| self.lists(words[0])).flatten().map(|&word| word.into()).collect()
    }

    fn lists(&self, flag: &str) -> bool {
        self.entry(flag).is_some()
    }

    /// The line that defines `flag`, as opposed to one that mentions it.
    fn entry(&self, flag: &str) -> Option<&str> {
        let is_name_or_value = |word: &&str| !word.starts_with(|first: char| first.is_ascii_lowercase());
        let defines = |line: &&str| {
            let mut words =
                line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(is_name_or_value);
            line.trim_start().starts_with('-') && words.any(|word| word == flag)
        };
        self.help.lines().find(defines)
    }
}

fn hexadecimal_mask(cpus: &[usize]) -> String {
    let cpus: BTreeSet<_> = cpus.iter().copied().collect();
    let digit =
        |place: usize| (0..4).map(|bit| u8::from(cpus.contains(&(4 * place + bit))) << bit).sum::<u8>();
    (0..=cpus.last().map_or(0, |last| last / 4)).rev().map(|place| format!("{:x}", digit(place))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(help: &str) -> Peer {
        Peer { path: "server".into(), help: help.into() }
    }

    #[test]
    fn a_recent_server_gets_its_own_spellings() {
        let peer = peer(
            "-t, --threads N   how many\n\
             -C, --cpu-mask M   where they run\n\
             -fa, --flash-attn [on|off|auto]   attention\n\
             -lm, --load-mode MODE   replaces --no-mmap\n\
             --context-shift, --no-context-shift   unlike -rtr elsewhere",
        );
        assert_eq!(
            peer.flags(&Threads { prefill: vec![1, 4, 65], decode: vec![4, 65] }, 768).join(" "),
            "--threads 2 --cpu-mask 20000000000000010 --cpu-strict 1 --flash-attn on --load-mode none \
             --no-context-shift"
        );
        assert_eq!(peer.variants().collect::<Vec<_>>(), [None]);
    }

    #[test]
    fn an_older_fork_gets_switches_and_runs_with_and_without_repacking() {
        let peer = peer(
            "  -c, --ctx-size N   tokens\n  -fa, --flash-attn   attention\n      --no-mmap   read the file\n  \
             -ck N, --ctx-checkpoints N   how many\n  -rtr, --run-time-repack   repack",
        );
        assert_eq!(
            peer.flags(&Threads { prefill: vec![0], decode: vec![0] }, 768).join(" "),
            "--ctx-size 768 --flash-attn --no-mmap --ctx-checkpoints 0"
        );
        assert_eq!(peer.variants().collect::<Vec<_>>(), [None, Some("-rtr")]);
    }
}
