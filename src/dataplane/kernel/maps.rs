//! Loads the compiled object, and gives typed access to its maps.

use std::error::Error;
use std::io;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use aya::maps::{HashMap, Map, MapData, MapError};
use aya::programs::SchedClassifier;
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::dataplane::NotInstalled;

pub const OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/serviceroute.o");

/// What an interface leads to. As text, it is the name of the program for that.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum Role {
    #[strum(serialize = "from_workload")]
    Workload,
    #[strum(serialize = "from_fabric")]
    Fabric,
}

pub const NEEDS_PRIVILEGES: &str = "the dataplane needs the BPF, NET_ADMIN and PERFMON capabilities; \
    run as root, or pass --dry-run to plan without them";

pub fn check_kernel() -> anyhow::Result<()> {
    match KernelVersion::current() {
        Ok(version) if version < KernelVersion::new(6, 6, 0) => {
            bail!("the dataplane needs Linux 6.6 or later for tcx, and this is {version}")
        }
        _ => Ok(()),
    }
}

/// Asked first, because a missing one shows only later and as any of several errors.
pub fn check_capabilities() -> anyhow::Result<()> {
    const NET_ADMIN: u64 = 1 << 12;
    const SYS_ADMIN: u64 = 1 << 21;
    const PERFMON_AND_BPF: u64 = 0b11 << 38;
    let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = u64::from_str_radix(effective.unwrap_or_default().trim(), 16)?;
    let has = |wanted| effective & wanted == wanted;
    ensure!(has(NET_ADMIN) && (has(PERFMON_AND_BPF) || has(SYS_ADMIN)), NEEDS_PRIVILEGES);
    Ok(())
}

/// A route has a guard at each end, and most routes share theirs.
pub fn max_guards(max_routes: u32) -> u32 {
    max_routes * 2 + 64
}

pub struct Loaded(Ebpf);

impl Loaded {
    /// Reuses the maps that are pinned in `directory`, and pins those that are not.
    pub fn open(directory: &Path, max_routes: u32) -> anyhow::Result<Self> {
        let ebpf = loader_without_btf()?
            .verifier_log_level(VerifierLogLevel::STATS)
            .default_map_pin_directory(directory)
            .map_max_entries("routes", max_routes)
            // Room for a route's new counters beside its old ones, and beside an earlier agent's.
            .map_max_entries("counters", max_routes * 2)
            .map_max_entries("guards", max_guards(max_routes))
            .load(OBJECT)?;
        let mut loaded = Self(ebpf);
        loaded.program(Role::Workload)?.load()?;
        loaded.program(Role::Fabric)?.load()?;
        Ok(loaded)
    }

    pub fn program(&mut self, role: Role) -> anyhow::Result<&mut SchedClassifier> {
        let name: &str = role.into();
        Ok(self.0.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
    }

    pub fn take<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> anyhow::Result<M> {
        Ok(self.0.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
    }

    pub fn table<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        Ok(Table { name, map: self.take(name)? })
    }
}

/// aya's only constructor parses all of the kernel's type information if it can open the file, which
/// doubles the agent's peak memory. The programs use none of it, so for that call no file can be opened.
fn loader_without_btf() -> nix::Result<EbpfLoader<'static>> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).map(|()| loader)
}

/// A hash map whose errors say why a route is not installed.
pub struct Table<K, V> {
    name: &'static str,
    map: HashMap<MapData, K, V>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn from_pin(directory: &Path, name: &'static str) -> anyhow::Result<Self> {
        Ok(Self { name, map: Map::HashMap(MapData::from_pin(directory.join(name))?).try_into()? })
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.map.get(key, 0).ok()
    }

    pub fn set(&mut self, key: &K, value: &V) -> Result<(), NotInstalled> {
        self.map.insert(key, value, 0).map_err(|error| match io_error_kind(&error) {
            Some(io::ErrorKind::ArgumentListTooLong) => NotInstalled::MapFull(self.name),
            _ => failure(&format!("write the {} map", self.name), error),
        })
    }

    /// Deleting what is already gone succeeds.
    pub fn delete(&mut self, key: &K) -> Result<(), NotInstalled> {
        match self.map.remove(key) {
            Err(error) if io_error_kind(&error) != Some(io::ErrorKind::NotFound) => {
                Err(failure(&format!("delete from the {} map", self.name), error))
            }
            _ => Ok(()),
        }
    }

    /// Bounded, because the kernel starts over whenever a program deletes the current key.
    pub fn keys(&self) -> Vec<K> {
        self.map.keys().map_while(Result::ok).take(1 << 21).collect()
    }

    /// Returns how many entries it deleted.
    pub fn retain(&mut self, mut keep: impl FnMut(&K) -> bool) -> usize {
        self.keys().iter().filter(|key| !keep(key) && self.map.remove(key).is_ok()).count()
    }
}

pub fn failure(action: &str, error: impl Into<anyhow::Error>) -> NotInstalled {
    NotInstalled::Kernel(format!("cannot {action}: {:#}", error.into()))
}

fn io_error_kind(error: &(dyn Error + 'static)) -> Option<io::ErrorKind> {
    std::iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref())
        .map(io::Error::kind)
}
