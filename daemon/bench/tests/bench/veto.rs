//! Wrong answers end a benchmark before it measures anything.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::process::{Child, Command};

use numaserve_bench::{BenchError, Host, Kernels, Settings, run};
use numaserve_protocol::Threads;
use numaserve_protocol::measure::{Divergence, Inspection, Vocabulary};

#[derive(Default)]
struct BrokenDecode {
    processes: Cell<usize>,
}

impl Host for BrokenDecode {
    fn numaserve(&self) -> Command {
        let answer: Result<_, String> = Ok(Inspection {
            kernels: "avx2".into(),
            trained_context: 8192,
            vocabulary: Vocabulary { size: 100, controls: vec![], endings: vec![], fragments: vec![] },
            divergence: Some(Divergence { prefill: 0.003, decode: 4.0, unrelated: 10.0 }),
            barriers: None,
        });
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo "$0""#, &serde_json::to_string(&answer).unwrap()]);
        command
    }

    fn spawn(&self, mut command: Command) -> std::io::Result<Child> {
        self.processes.set(self.processes.get() + 1);
        command.spawn()
    }
}

#[test]
fn a_failed_check_starts_no_server_and_gives_no_report() {
    let settings = Settings {
        model: "model.gguf".into(),
        kernels: Kernels::Auto,
        nodes: vec![0],
        threads: Threads { prefill: vec![0], decode: vec![0], are_loose: false },
        depths: vec![512],
        rounds: NonZeroUsize::MIN,
        peers: Vec::new(),
        profile: false,
    };
    let host = BrokenDecode::default();
    let result = run(&host, &settings);
    assert!(matches!(result, Err(BenchError::Incorrect { phase: "decode", .. })), "{result:?}");
    assert_eq!(host.processes.get(), 1);
}
