//! Child processes and threads that end when they are dropped.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use nix::sys::prctl::set_pdeathsig;
pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use serde_json::Value;

/// Runs a command to its end, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into()
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// The kernel kills the process when the calling thread ends.
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// After `SIGSTOP` it waits until every thread has stopped, which on a busy machine takes a while.
    pub fn signal(&self, signal: Signal) {
        let id = Pid::from_raw(self.id() as i32);
        kill(id, signal).unwrap();
        if signal == Signal::SIGSTOP {
            waitid(Id::Pid(id), WaitPidFlag::WSTOPPED).unwrap();
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// The lines of a JSON log that have this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        let log = self.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["message"] == message).collect()
    }

    /// The line that the product logs once it is listening.
    pub fn wait_for_start(&mut self) -> Value {
        // An emulated kernel's verifier is slow.
        crate::within(crate::PATIENCE * 10, || {
            assert_eq!(self.exit_status(), None, "it ended at once");
            self.logged("starting").pop().ok_or("it has not logged its start")
        })
    }

    pub fn status(&self, field: &str) -> u64 {
        process_status(self.id(), field)
    }
}

/// A number from `/proc/<id>/status`, such as `VmHWM` in KiB or `Threads`.
pub fn process_status(id: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap()
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let mut tail: Vec<_> = log.lines().rev().take(12).collect();
            tail.reverse();
            eprintln!("--- the end of {:?}\n{}", self.log.file_name().unwrap(), tail.join("\n"));
        }
    }
}

/// Runs a shell script when it is dropped or this process ends, however that happens.
pub struct Janitor(Child);

impl Janitor {
    /// The script has the argument as `$0`.
    pub fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read _; {script}")]).arg(argument).process_group(0);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// A thread that runs until it is told to stop.
pub struct Background<T = ()> {
    running: Arc<AtomicBool>,
    thread: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> Background<T> {
    /// `work` is given a function that says whether to go on.
    pub fn spawn(work: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static) -> Self {
        let running = Arc::new(AtomicBool::new(true));
        let flag = running.clone();
        Self {
            running,
            thread: Some(thread::spawn(move || work(&|| flag.load(Ordering::Relaxed)))),
        }
    }

    pub fn finish(mut self) -> T {
        self.running.store(false, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.running.store(false, Ordering::Relaxed);
        let has_failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!has_failed || thread::panicking(), "a background thread failed");
    }
}
