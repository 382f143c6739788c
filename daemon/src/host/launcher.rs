//! Starts processes that are bound from their first instruction and cannot outlive this one.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc;

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};
use tokio::sync::oneshot;

use super::{BindError, Binder};

/// systemd sets these for the daemon. A child process must not act on them.
const SYSTEMD_VARIABLES: [&str; 7] = [
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_FDNAMES",
    "CREDENTIALS_DIRECTORY",
];

type Job = Box<dyn FnOnce() + Send>;

/// A thread that starts one replica's processes. They inherit its CPUs and its memory policy, and the kernel
/// kills them when the thread ends, so it cannot be a thread of a pool.
pub struct Launcher {
    jobs: mpsc::Sender<Job>,
    /// Why binding failed, if it did. Its processes still run.
    pub unbound: Option<BindError>,
}

impl Launcher {
    pub fn new(binder: &Binder, cpus: &[usize], nodes: &[usize]) -> Self {
        let (binder, cpus, nodes) = (binder.clone(), cpus.to_vec(), nodes.to_vec());
        // Anew for each process, because a reload moves all of the daemon's threads to the router's CPUs.
        Self::start(move |job| binder.while_bound(&cpus, &nodes, job))
    }

    /// Its processes may run wherever the calling thread may.
    pub fn without_binding() -> Self {
        Self::start(|job| {
            job();
            Ok(())
        })
    }

    fn start(run: impl Fn(Job) -> Result<(), BindError> + Send + 'static) -> Self {
        let ((jobs, next_job), (report, bound)) = (mpsc::channel::<Job>(), mpsc::channel());
        std::thread::spawn(move || {
            drop(report.send(run(Box::new(|| ()))));
            next_job.into_iter().for_each(|job| drop(run(job)));
        });
        Self { jobs, unbound: bound.recv().expect("the thread reports first").err() }
    }

    pub async fn spawn(&self, mut command: tokio::process::Command) -> io::Result<tokio::process::Child> {
        die_with_parent(command.as_std_mut());
        let runtime = tokio::runtime::Handle::current();
        let spawn = move || {
            let _runtime = runtime.enter();
            command.spawn()
        };
        self.submit(spawn).await.map_err(launcher_ended)?
    }

    fn submit<T: Send + 'static>(&self, spawn: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
        let (reply, spawned) = oneshot::channel();
        // A job that is not taken drops `reply`, which tells the caller.
        drop(self.jobs.send(Box::new(move || drop(reply.send(spawn())))));
        spawned
    }
}

impl numaserve_bench::Host for Launcher {
    fn numaserve(&self) -> Command {
        own_command()
    }

    fn spawn(&self, mut command: Command) -> io::Result<Child> {
        die_with_parent(&mut command);
        self.submit(move || command.spawn()).blocking_recv().map_err(launcher_ended)?
    }
}

fn launcher_ended(_: oneshot::error::RecvError) -> io::Error {
    io::Error::other("its launcher has ended")
}

/// This binary, with no arguments yet.
pub fn own_command() -> Command {
    // Not the binary's path: an upgrade may have put another version there.
    let mut command = Command::new("/proc/self/exe");
    // On a failed assertion ggml would run a debugger, whose output could show a prompt.
    command.arg0("numaserve").env("GGML_NO_BACKTRACE", "1");
    SYSTEMD_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    command
}

/// The descriptors must stay open until the process has started.
pub fn pass_on<'a>(command: &mut Command, descriptors: impl Iterator<Item = BorrowedFd<'a>>) {
    let numbers = Vec::from_iter(descriptors.map(|descriptor| descriptor.as_raw_fd()));
    // SAFETY: between fork and exec the closure only makes system calls, which clear a flag of each descriptor.
    unsafe {
        command.pre_exec(move || {
            numbers
                .iter()
                .try_for_each(|&number| Errno::result(libc::fcntl(number, libc::F_SETFD, 0)).map(drop))?;
            Ok(())
        })
    };
}

fn die_with_parent(command: &mut Command) {
    // In its own process group, the child does not get the terminal's Ctrl-C and can finish its request.
    command.process_group(0);
    let parent = getpid();
    let ask_for_signal = move || {
        set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(ask_for_signal) };
}
