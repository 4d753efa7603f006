//! Loads the compiled object, and gives typed access to its maps.

use std::collections;
use std::error::Error;
use std::hash::Hash;
use std::io;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use aya::maps::{HashMap, Map, MapData, MapError};
use aya::programs::SchedClassifier;
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, Pod, TestRun, TestRunOptions, VerifierLogLevel};
use rustix::thread::{CapabilitySet, capabilities};

use strum::IntoEnumIterator;

use crate::dataplane::NotInstalled;

pub const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/serviceroute.o");

#[derive(Clone, Copy, PartialEq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Program {
    FromWorkload,
    TowardWorkload,
    FromFabric,
    FromTunnel,
    Sweep,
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
    let effective =
        capabilities(None).context("cannot read this process's capabilities")?.effective;
    let has = |wanted| effective.contains(wanted);
    let may_load =
        has(CapabilitySet::BPF | CapabilitySet::PERFMON) || has(CapabilitySet::SYS_ADMIN);
    ensure!(may_load && has(CapabilitySet::NET_ADMIN), NEEDS_PRIVILEGES);
    Ok(())
}

pub struct Loaded(Ebpf);

impl Loaded {
    /// Reuses the maps that are pinned in `directory`, whatever their size, and pins those that are
    /// not.
    pub fn open(directory: &Path, sizes: &[(&str, u32)]) -> anyhow::Result<Self> {
        let mut loader = EbpfLoader::new();
        // The programs use none of the kernel's type information, which is large.
        loader.btf(None);
        loader.verifier_log_level(VerifierLogLevel::STATS).default_map_pin_directory(directory);
        for &(name, size) in sizes {
            loader.map_max_entries(name, size);
        }
        let mut loaded = Self(loader.load(OBJECT)?);
        for program in Program::iter() {
            loaded.program(program)?.load()?;
        }
        Ok(loaded)
    }

    pub fn program(&mut self, program: Program) -> anyhow::Result<&mut SchedClassifier> {
        let name: &str = program.into();
        Ok(self.0.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
    }

    /// Runs a program on a frame with this payload, so many times.
    pub fn run(&mut self, program: Program, payload: &[u8], repeat: u32) -> anyhow::Result<()> {
        const ETHERNET_HEADER: [u8; 14] = [0; 14];
        let frame = [&ETHERNET_HEADER, payload].concat();
        let options = TestRunOptions { data_in: Some(&frame), repeat, ..TestRunOptions::default() };
        Ok(self.program(program)?.test_run(options).map(drop)?)
    }

    pub fn take<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> anyhow::Result<M> {
        Ok(self.0.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
    }

    pub fn table<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        Ok(Table { name, map: self.take(name)? })
    }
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

    /// Makes it hold exactly these entries, and returns how many differed.
    pub fn restore(&mut self, wanted: &collections::HashMap<K, V>) -> usize
    where
        K: Hash + Eq,
        V: PartialEq,
    {
        let surplus = self.retain(|key| wanted.contains_key(key));
        let wrong = wanted
            .iter()
            .filter(|&(key, value)| self.get(key) != Some(*value) && self.set(key, value).is_ok());
        surplus + wrong.count()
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
