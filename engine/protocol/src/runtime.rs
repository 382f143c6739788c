//! Another project's `llama-server`. Flags differ between forks and versions, so they come from its `--help`.

use std::collections::BTreeSet;
use std::process::Command;

use crate::Threads;

pub const CHAT_PATH: &str = "/v1/chat/completions";
pub const COMPLETION_PATH: &str = "/v1/completions";

const REQUIRED_FLAGS: [&str; 5] = ["--model", "--host", "--port", "--threads", "--ctx-size"];

pub struct Help(String);

impl Help {
    /// The error says why it is no `llama-server`'s.
    pub fn new(text: String) -> Result<Self, String> {
        let help = Self(text);
        match REQUIRED_FLAGS.into_iter().find(|flag| !help.lists(flag)) {
            Some(flag) => Err(format!("its --help lists no {flag}")),
            None => Ok(help),
        }
    }

    pub fn lists(&self, flag: &str) -> bool {
        self.entry(flag).is_some()
    }

    /// Whether the text for `flag` has `word` in it.
    pub fn offers(&self, flag: &str, word: &str) -> bool {
        let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        self.entry(flag).is_some_and(|entry| entry.split(|letter| !is_in_word(letter)).any(|own| own == word))
    }

    /// The lines that define `flag`, as opposed to those that mention it or say that it is gone.
    fn entry(&self, flag: &str) -> Option<String> {
        // Deeper lines go on from the last, even if they begin with a flag.
        let begins_entry =
            |line: &str| line.find('-').is_some_and(|at| at < 12 && line[..at].trim().is_empty());
        let is_name_or_value = |word: &&str| !word.starts_with(|first: char| first.is_ascii_lowercase());
        let defines = |line: &&str| {
            let mut words =
                line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(is_name_or_value);
            begins_entry(line) && words.any(|word| word == flag)
        };
        let mut lines = self.0.lines();
        let first = lines.find(defines)?;
        let entry = Vec::from_iter([first].into_iter().chain(lines.take_while(|line| !begins_entry(line))));
        Some(entry.join("\n")).filter(|entry| !entry.contains("has been removed"))
    }

    /// Those of `wanted` whose first word it lists.
    pub fn known(&self, wanted: &[&[&str]]) -> Vec<String> {
        wanted
            .iter()
            .filter(|words| self.lists(words[0]))
            .flat_map(|words| words.iter().map(|&word| word.into()))
            .collect()
    }

    /// One request at a time on these threads, with the weights in its own memory and no prompt ever cut short.
    pub fn replica_flags(&self, threads: &Threads, context: usize) -> Vec<String> {
        let [decode, prefill, context] =
            [threads.decode.len(), threads.prefill.len(), context].map(|n| n.to_string());
        let [decode_mask, prefill_mask] =
            [&threads.decode, &threads.prefill].map(|cpus| hexadecimal_mask(cpus));
        let mut flags = self.known(&[
            &["--threads", &decode],
            &["--threads-batch", &prefill],
            &["--ctx-size", &context],
            &["--parallel", "1"],
            // It was a switch before it took a value.
            if self.offers("--flash-attn", "off") { &["--flash-attn", "on"] } else { &["--flash-attn"] },
            if self.lists("--load-mode") { &["--load-mode", "none"] } else { &["--no-mmap"] },
            &["--gpu-layers", "0"],
            &["--no-context-shift"],
        ]);
        if !threads.are_loose {
            flags.extend(self.known(&[
                &["--cpu-mask", &decode_mask, "--cpu-strict", "1"],
                &["--cpu-mask-batch", &prefill_mask, "--cpu-strict-batch", "1"],
            ]));
        }
        flags
    }
}

/// Takes away the variables that would change its settings unseen. A build with OpenMP is pinned from here.
pub fn set_environment(command: &mut Command, Threads { prefill, decode, are_loose }: &Threads) {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LLAMA_")) {
        command.env_remove(name);
    }
    if !are_loose {
        let decode_first = decode.iter().chain(prefill.iter().filter(|cpu| !decode.contains(cpu)));
        let places: Vec<_> = decode_first.map(|cpu| format!("{{{cpu}}}")).collect();
        command.env("OMP_PLACES", places.join(",")).env("OMP_PROC_BIND", "close");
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

    #[test]
    fn a_recent_server_gets_its_own_spellings() {
        let help = Help(
            "-t, --threads N   how many\n\
             -C, --cpu-mask M   where they run\n\
             -fa, --flash-attn [on|off|auto]   attention\n\
             -lm, --load-mode MODE   replaces --no-mmap\n\
             -np, --parallel N   the argument has been removed\n\
             --context-shift, --no-context-shift   unlike -rtr elsewhere"
                .into(),
        );
        let threads = Threads { prefill: vec![1, 4, 65], decode: vec![4, 65], are_loose: false };
        assert_eq!(
            help.replica_flags(&threads, 768).join(" "),
            "--threads 2 --flash-attn on --load-mode none --no-context-shift --cpu-mask 20000000000000010 \
             --cpu-strict 1"
        );
        assert!(!help.lists("-rtr"));
    }

    #[test]
    fn an_older_fork_gets_switches() {
        let help = Help(
            "  -c, --ctx-size N   tokens\n  -fa, --flash-attn   attention\n      --no-mmap   read".into(),
        );
        let threads = Threads { prefill: vec![0], decode: vec![0], are_loose: false };
        assert_eq!(help.replica_flags(&threads, 768).join(" "), "--ctx-size 768 --flash-attn --no-mmap");
    }
}
