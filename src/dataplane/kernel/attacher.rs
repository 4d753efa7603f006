//! Attaches programs to interfaces, at once or on a thread of its own. On Linux 6.12 each attachment
//! waits out an RCU grace period, which the agent's thread must not.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use aya::programs::TcAttachType;
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::maps::{Loaded, Program};
use crate::dataplane::Link;

pub struct Attacher {
    shared: Arc<Shared>,
    jobs: mpsc::Sender<(Link, Program, PathBuf)>,
}

struct Shared {
    programs: Mutex<Loaded>,
    progress: Mutex<Progress>,
    /// Rings when a job is done.
    done: Arc<Notify>,
}

#[derive(Default)]
struct Progress {
    /// How many jobs each ifindex has left.
    pending: HashMap<u32, usize>,
    /// Each with whether it succeeded.
    finished: Vec<(u32, bool)>,
}

/// Attaching is also how the agent learns whether a program was there. Listing an interface's
/// programs would need `CAP_SYS_ADMIN`.
#[derive(PartialEq)]
pub enum Attached {
    InPlace,
    Afresh,
}

impl Attacher {
    pub fn start(programs: Loaded, done: Arc<Notify>) -> std::io::Result<Self> {
        let shared =
            Arc::new(Shared { programs: Mutex::new(programs), progress: Mutex::default(), done });
        let ((jobs, queue), worker) = (mpsc::channel::<(Link, _, PathBuf)>(), shared.clone());
        std::thread::Builder::new().name("attacher".into()).spawn(move || {
            for (link, program, pin) in queue {
                let mut programs = worker.programs.lock();
                let result = attach(&mut programs, program, &link, &pin);
                // The agent's thread, if it waits, goes ahead of the next job.
                MutexGuard::unlock_fair(programs);
                worker.finish(link.index, result.is_ok());
            }
        })?;
        Ok(Self { shared, jobs })
    }

    fn programs(&self) -> MutexGuard<'_, Loaded> {
        self.shared.programs.lock()
    }

    pub fn attach_now(
        &self,
        link: &Link,
        program: Program,
        pin: &Path,
    ) -> anyhow::Result<Attached> {
        attach(&mut self.programs(), program, link, pin)
    }

    pub fn attach_soon(&self, link: &Link, program: Program, pin: PathBuf) {
        *self.shared.progress.lock().pending.entry(link.index).or_default() += 1;
        if self.jobs.send((link.clone(), program, pin)).is_err() {
            self.shared.finish(link.index, false);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.shared.progress.lock().pending.is_empty()
    }

    /// Whether the interface may still lack a program that it was to get soon.
    pub fn is_pending(&self, index: u32) -> bool {
        let progress = self.shared.progress.lock();
        progress.pending.contains_key(&index) || progress.finished.contains(&(index, false))
    }

    /// The ifindex of each job that has ended since the last call, and whether it succeeded.
    pub fn take_finished(&self) -> Vec<(u32, bool)> {
        std::mem::take(&mut self.shared.progress.lock().finished)
    }
}

impl Shared {
    fn finish(&self, index: u32, succeeded: bool) {
        let mut progress = self.progress.lock();
        let left = progress.pending.remove(&index).filter(|&jobs| jobs > 1);
        progress.pending.extend(left.map(|jobs| (index, jobs - 1)));
        progress.finished.push((index, succeeded));
        self.done.notify_one();
    }
}

/// Swaps the program inside a pinned link, which loses no packet, or else makes a new link.
fn attach(
    programs: &mut Loaded,
    program: Program,
    link: &Link,
    pin: &Path,
) -> anyhow::Result<Attached> {
    let side = match program {
        Program::TowardWorkload => TcAttachType::Egress,
        _ => TcAttachType::Ingress,
    };
    let program = programs.program(program)?;
    if pin.try_exists()? {
        let pinned = SchedClassifierLink::try_from(FdLink::from(PinnedLink::from_pin(pin)?))?;
        if let Ok(id) = program.attach_to_link(pinned) {
            program.take_link(id)?;
            return Ok(Attached::InPlace);
        }
        // The pin has outlived its interface, or someone detached the link.
        fs::remove_file(pin)?;
    }
    // aya asks libc for the ifindex, which reports a want of file descriptors as a missing file.
    drop(fs::File::open("/")?);
    let order = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = program.attach_with_options(&link.name, side, order)?;
    let attached = FdLink::try_from(program.take_link(id)?)?;
    anyhow::ensure!(!is_gone(link), "it was replaced meanwhile");
    attached.pin(pin)?;
    Ok(Attached::Afresh)
}

pub fn is_gone(link: &Link) -> bool {
    match nix::net::if_::if_nametoindex(link.name.as_str()) {
        Ok(index) => index != link.index,
        Err(error) => error == nix::errno::Errno::ENODEV,
    }
}
