//! Another project's `llama-server` as a replica.
//!
//! The worker *becomes* the runtime, so that it is bound, proved and killed as any worker is. First it starts a
//! child, which reads prompts as usual and passes each request on. This is the only place where a worker speaks
//! OpenAI's format.

mod flags;
mod link;
mod relay;
mod request;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use numaserve_chat::{ChatFormat, PromptReader};
use numaserve_llama::Model;
use numaserve_protocol::runtime::{Help, set_environment};
use numaserve_protocol::{Loaded, Running, Runtime, WorkerSpec, unguessable_digits};

use crate::api;
use crate::cache::{Catalog, Identity};
use crate::prepare::Preparer;
use crate::start::{StartError, loaded, report};
use link::Link;
use relay::Relay;
pub(crate) use request::prepare as prepare_for_runtime;

/// How many states a runtime may keep of a model that cannot be rewound.
pub(crate) const CHECKPOINTS: u64 = 4;

/// They lie beside the worker's socket, in a folder that only we can read.
struct Files {
    socket: PathBuf,
    key: PathBuf,
    template: PathBuf,
}

impl Files {
    fn of(spec: &WorkerSpec) -> Self {
        let [socket, key, template] =
            ["runtime.sock", "key", "jinja"].map(|end| spec.socket.with_extension(end));
        Self { socket, key, template }
    }
}

pub(crate) fn serve(spec: &WorkerSpec, runtime: &Runtime) -> Result<(), StartError> {
    match runtime.running {
        None => become_runtime(spec, runtime),
        Some(running) => serve_as_adapter(spec, running),
    }
}

/// Replaces this process with the runtime, and so returns only on failure.
fn become_runtime(spec: &WorkerSpec, runtime: &Runtime) -> Result<(), StartError> {
    let unusable = |problem: &dyn std::fmt::Display| {
        StartError::Runtime(format!("the `runtime` {} cannot be used: {problem}", runtime.program.display()))
    };
    let command = || {
        let mut command = Command::new(&runtime.program);
        set_environment(&mut command, &spec.threads);
        // Where it would look for a file of settings.
        command.envs(spec.socket.parent().map(|folder| ("XDG_CONFIG_HOME", folder)));
        command
    };
    let not_run = |error: io::Error| match error.kind() {
        io::ErrorKind::OutOfMemory => StartError::Spawn(error),
        _ => unusable(&error),
    };
    let printed = command().arg("--help").output().map_err(not_run)?;
    let help = Help::new(String::from_utf8_lossy(&[printed.stdout, printed.stderr].concat()).into());
    let help =
        help.map_err(|problem| unusable(&format_args!("{problem}; give the path of a llama-server")))?;

    let files = Files::of(spec);
    let port = prepare(spec, &files, &help).map_err(StartError::Socket)?;
    let flags = flags::translate(&help, spec, &files, port).map_err(|problem| unusable(&problem))?;
    let mut for_child = spec.clone();
    let running = Some(Running { pid: std::process::id(), port });
    for_child.engine.runtime = Some(Runtime { running, ..runtime.clone() });
    let mut child = Command::new("/proc/self/exe");
    child.arg0("numaserve").arg("worker").arg(serde_json::json!(for_child).to_string());
    child.spawn().map_err(StartError::Spawn)?;
    Err(not_run(command().args(flags).stdout(Stdio::null()).exec()))
}

/// Gives a free port, unless the runtime can listen on a Unix socket. Any user can reach a port: hence the key.
fn prepare(spec: &WorkerSpec, files: &Files, help: &Help) -> io::Result<Option<u16>> {
    std::fs::write(&files.key, unguessable_digits())?;
    std::fs::write(&files.template, spec.chat.template.as_deref().unwrap_or_default())?;
    drop(std::fs::remove_file(&files.socket));
    let free_port = || Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port());
    (!help.offers("--host", "sock")).then(free_port).transpose()
}

fn serve_as_adapter(spec: &WorkerSpec, running: Running) -> Result<(), StartError> {
    // If the runtime exited before this process set its parent-death signal, that signal never comes.
    if std::os::unix::process::parent_id() != running.pid {
        return Ok(());
    }
    let model = Arc::new(Model::load_vocabulary(&spec.header).map_err(StartError::Load)?);
    let format = ChatFormat::new(&model, &spec.chat).map_err(StartError::Chat)?;
    if format.has_own_budget(&Default::default()) == Ok(true) {
        let problem = "a `runtime` cannot be held to this `reasoning_effort`; give a `reasoning_budget` too";
        return Err(StartError::Chat(problem.into()));
    }
    let identity = Identity::of_files(&spec.model_files).map_err(StartError::Cache)?;
    let catalog = Catalog::new(identity, None).map_err(StartError::Cache)?;
    let reader = PromptReader::new(model, format, spec.context);
    let preparer =
        Preparer::new(reader, catalog, spec.defaults.clone(), Err("images need the built-in engine"));
    let cpu_ticks = move || {
        let stat =
            procfs::process::Process::new(running.pid.cast_signed()).and_then(|process| process.stat());
        stat.map_or(0, |stat| stat.utime + stat.stime)
    };
    let jobs = api::start(
        &spec.socket,
        Arc::clone(&preparer),
        prepare_for_runtime,
        Box::new(cpu_ticks),
        Default::default(),
    )
    .map_err(StartError::Socket)?;

    let link = Link::new(&Files::of(spec), running.port).map_err(StartError::Socket)?;
    let tasks =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(StartError::Socket)?;
    tasks.block_on(link.until_loaded());
    let reader = &preparer.reader;
    let speculation = Vec::from_iter(spec.engine.speculation.map(|chosen| chosen.name().into()));
    report(&Ok(Loaded { kernels: "external".into(), speculation, ..loaded(spec, reader) }));
    let mut relay = Relay::new(link, &reader.format);
    jobs.serve(|job, running| tasks.block_on(relay.run(job, running)));
    Ok(())
}
