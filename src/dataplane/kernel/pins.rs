//! The directory on bpffs that keeps the dataplane alive without an agent.
//!
//! ```text
//! links/<ifindex>    the tcx link on an interface's ingress, shared by every layout
//! egress/<ifindex>   the same on a producer's egress
//! staged/<ifindex>   a link that is about to replace one of another layout
//! maps-v<version>/   the maps of one layout
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::layout::VERSION;
use super::support::NEEDS_PRIVILEGES;

const MAPS_PREFIX: &str = "maps-";

/// Holding one keeps any other agent, and `cleanup`, off the directory.
pub struct Pins {
    root: PathBuf,
    _lock: File,
}

pub struct Links {
    pub ingress: PathBuf,
    pub egress: PathBuf,
    pub staged: PathBuf,
}

impl Links {
    pub fn all(&self) -> [&Path; 3] {
        [&self.ingress, &self.egress, &self.staged]
    }
}

impl Pins {
    pub fn lock(root: &Path) -> anyhow::Result<Self> {
        let shown = root.display();
        let existing = root.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        if statfs(existing).with_context(|| format!("cannot inspect {shown}"))?.filesystem_type()
            != BPF_FS_MAGIC
        {
            bail!(
                "{shown} is not on a BPF filesystem; mount one with `mount -t bpf bpf /sys/fs/bpf`, or pass --pin-dir"
            );
        }
        let lock = fs::create_dir_all(root).and_then(|()| File::open(root));
        let lock = lock.with_context(|| format!("cannot open {shown}; {NEEDS_PRIVILEGES}"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root: root.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!("a running agent holds {shown}; stop it first"),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {shown}")),
        }
    }

    pub fn links(&self) -> Links {
        let [ingress, egress, staged] =
            ["links", "egress", "staged"].map(|name| self.root.join(name));
        Links { ingress, egress, staged }
    }

    pub fn maps(&self) -> PathBuf {
        self.maps_of(VERSION)
    }

    pub fn maps_of(&self, version: u32) -> PathBuf {
        self.root.join(format!("{MAPS_PREFIX}v{version}"))
    }

    pub fn prepare(&self) -> io::Result<()> {
        self.links().all().into_iter().chain([&*self.maps()]).try_for_each(fs::create_dir_all)
    }

    pub fn remove_other_maps(&self) -> io::Result<()> {
        let mut others = self.map_directories()?.into_iter().filter(|path| *path != self.maps());
        others.try_for_each(fs::remove_dir_all)
    }

    /// Unhooks every interface and frees every map. Returns how many links there were. Anything in
    /// the directory that is not ours stays.
    pub fn remove_all(self) -> io::Result<usize> {
        let links = fs::read_dir(self.links().ingress).map_or(0, Iterator::count);
        let directories =
            self.links().all().map(PathBuf::from).into_iter().chain(self.map_directories()?);
        directories.filter(|path| path.exists()).try_for_each(fs::remove_dir_all)?;
        match fs::remove_dir(&self.root) {
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::ResourceBusy
                ) =>
            {
                Err(error)
            }
            _ => Ok(links),
        }
    }

    fn map_directories(&self) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.root)?.collect::<io::Result<Vec<_>>>()?;
        let ours = entries
            .iter()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(MAPS_PREFIX));
        Ok(ours.map(fs::DirEntry::path).collect())
    }
}
