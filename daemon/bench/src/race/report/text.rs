//! A report, for people.

use std::collections::BTreeMap;
use std::fmt::{Display, Formatter, Result};

use numaserve_protocol::measure::{Barriers, CriticalPath};

use super::figure::{Figure, TokenWork};
use super::{Choices, Report, is_better_setting};
use crate::race::check::Check;
use crate::race::spread::Spread;

const MEBIBYTE: f64 = (1 << 20) as f64;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> Result {
        self.write_conditions(out)?;
        self.figures.iter().try_for_each(|figure| write_figure(out, figure))?;
        self.write_memory(out)?;
        writeln!(out, "\nRounds: {}. Figures are their medians, with their range in brackets.", self.rounds)?;
        if self.figures.iter().flat_map(|figure| &figure.speeds).any(|speed| speed.better_setting.is_some()) {
            writeln!(out, "* marks the better of a peer's settings.")?;
        }
        Ok(())
    }
}

impl Report {
    fn write_conditions(&self, out: &mut Formatter) -> Result {
        writeln!(out, "model     {}", self.model)?;
        writeln!(
            out,
            "placed    on nodes {:?}, a thread on each of CPUs {:?}",
            self.nodes, self.compute_cpus
        )?;
        writeln!(out, "kernels   {}", self.kernels)?;
        if let Some(Choices { batch_tokens, streaming }) = &self.choices {
            writeln!(out, "batch     {batch_tokens} tokens")?;
            streaming.iter().try_for_each(|streaming| writeln!(out, "streaming {streaming}"))?;
        }
        match self.check {
            Some(Check { prefill_divergence, decode_divergence, limit }) => writeln!(
                out,
                "check     passed: KL divergence from llama.cpp's own code is {prefill_divergence:.1e} in \
                 prefill and {decode_divergence:.1e} in decode (limit {limit:.1e})"
            )?,
            None => writeln!(out, "check     nothing to compare: this is llama.cpp's own code")?,
        }
        match self.barriers {
            Some(Barriers { depth, ours, llama_cpp }) => writeln!(
                out,
                "barriers  {ours} for a token decoded after {depth}, against {llama_cpp} in llama.cpp's own code"
            )?,
            None => writeln!(out, "barriers  not counted: that takes at least 2 threads")?,
        }
        writeln!(out, "reads     {} GB/s", scaled(self.read_bytes_per_second, 1e-9, 1))?;
        writeln!(
            out,
            "int8      {} G multiply-adds/s",
            scaled(self.integer_multiply_adds_per_second, 1e-9, 0)
        )?;
        let mut peers: Vec<_> = self.servers.iter().filter(|server| server.peer.is_some()).collect();
        peers.dedup_by_key(|server| server.peer);
        peers.iter().try_for_each(|peer| writeln!(out, "{:<9} {}", peer.name, peer.command.join(" ")))
    }

    fn write_memory(&self, out: &mut Formatter) -> Result {
        writeln!(out, "\npeak memory, loading included")?;
        let peak = |server: usize| self.servers[server].peak_memory_bytes as f64;
        write_row(out, ["", "MiB", "", if self.servers.len() > 1 { "ours / theirs" } else { "" }])?;
        for (index, server) in self.servers.iter().enumerate() {
            let name = marked(&server.name, is_better_setting(&self.servers, index, peak));
            let ratio = server.peer.map(|_| format!("{:.2}", peak(0) / peak(index))).unwrap_or_default();
            write_row(out, [&name, &format!("{:.0}", peak(index) / MEBIBYTE), "", &ratio])?;
        }
        Ok(())
    }
}

fn write_figure(out: &mut Formatter, figure: &Figure) -> Result {
    let depth = figure.depth;
    match figure.work_per_token {
        TokenWork::Arithmetic { integer_multiply_adds } => {
            writeln!(
                out,
                "\nprefill of {depth} tokens, each {:.0} M int8 multiply-adds",
                integer_multiply_adds / 1e6
            )?;
        }
        TokenWork::Reads { weight_bytes, cache_bytes } => writeln!(
            out,
            "\ndecode after {depth} tokens, each reading {:.1} MB of weights and {:.1} MB of cache",
            weight_bytes / 1e6,
            cache_bytes / 1e6
        )?,
    }
    write_row(
        out,
        ["", "tokens/s", "% of ceiling", if figure.speeds.len() > 1 { "ours / theirs" } else { "" }],
    )?;
    for speed in &figure.speeds {
        let name = marked(&speed.server, speed.better_setting);
        let share = speed.share_of_ceiling.map_or("-".into(), |share| scaled(share, 100.0, 0));
        let ratio = speed.our_ratio.map(|ratio| scaled(ratio, 1.0, 2)).unwrap_or_default();
        write_row(out, [&name, &scaled(speed.tokens_per_second, 1.0, 1), &share, &ratio])?;
    }
    if let Some(ceiling) = figure.ceiling_tokens_per_second {
        write_row(out, ["ceiling", &scaled(ceiling, 1.0, 1), "", ""])?;
    }
    figure.seconds_by_operator.iter().try_for_each(|seconds| write_profile(out, seconds))?;
    write_critical_paths(out, &figure.critical_path_by_threads)
}

fn write_critical_paths(out: &mut Formatter, paths: &BTreeMap<usize, CriticalPath>) -> Result {
    if !paths.is_empty() {
        writeln!(out, "\n  critical path, which ignores the memory's limit")?;
    }
    paths.iter().try_for_each(|(threads, path)| {
        let (inside, percent, outside) = (1e6 * path.seconds, 100.0 * path.efficiency, 1e6 * path.seconds_outside);
        writeln!(out, "{inside:>10.1} us/token on {threads} threads, {percent:.0}% efficient, and {outside:.1} us around the graph")
    })
}

fn write_profile(out: &mut Formatter, seconds_by_operator: &BTreeMap<String, f64>) -> Result {
    let total: f64 = seconds_by_operator.values().sum();
    let mut slowest_first: Vec<_> = seconds_by_operator.iter().collect();
    slowest_first.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    writeln!(out, "\n  us/token   share  operator")?;
    slowest_first.into_iter().try_for_each(|(operator, seconds)| {
        writeln!(out, "{:>10.1} {:>6.1}%  {operator}", 1e6 * seconds, 100.0 * seconds / total)
    })
}

fn write_row(out: &mut Formatter, [name, value, share, ratio]: [&str; 4]) -> Result {
    writeln!(out, "{}", format!("  {name:<15} {value:<25} {share:<15} {ratio}").trim_end())
}

fn marked(name: &str, better_setting: Option<bool>) -> String {
    if better_setting == Some(true) { format!("{name} *") } else { name.into() }
}

fn scaled(Spread { median, lowest, highest }: Spread, scale: f64, decimals: usize) -> String {
    let [median, lowest, highest] = [median, lowest, highest].map(|value| value * scale);
    format!("{median:.decimals$} ({lowest:.decimals$}-{highest:.decimals$})")
}
