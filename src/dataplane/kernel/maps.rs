//! Loads the compiled object, and gives typed access to its maps.

use std::collections;
use std::error::Error;
use std::hash::Hash;
use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use aya::maps::{HashMap, Map, MapData, MapError};
use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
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
    FromWireguard,
    Ping,
    Sweep,
    Readdress,
}

pub struct Loaded(Ebpf);

impl Loaded {
    /// Reuses the maps that are pinned in `directory`, whatever their size, and pins those that are
    /// not.
    pub fn open(directory: &Path, sizes: &[(&str, u32)], tunnel_port: u16) -> anyhow::Result<Self> {
        let mut loader = loader_without_btf()?;
        loader.verifier_log_level(VerifierLogLevel::STATS).default_map_pin_directory(directory);
        loader.override_global("TUNNEL_PORT", &tunnel_port, true);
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

    /// A second handle on a program, for use while another thread has these. aya gives one only for a pin.
    pub fn share(&mut self, program: Program, directory: &Path) -> anyhow::Result<SchedClassifier> {
        let pin = directory.join(<&str>::from(program));
        // An earlier agent may have died here.
        let _ = fs::remove_file(&pin);
        self.program(program)?.pin(&pin)?;
        let shared = SchedClassifier::from_pin(&pin)?;
        fs::remove_file(pin)?;
        Ok(shared)
    }

    pub fn take<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> anyhow::Result<M> {
        Ok(self.0.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
    }

    /// The kernel reads and writes a trie's entries as it does a hash map's.
    pub fn trie<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        let Some(Map::LpmTrie(data)) = self.0.take_map(name) else {
            anyhow::bail!("no trie {name}")
        };
        Ok(Table { name, map: Map::HashMap(data).try_into()? })
    }

    pub fn table<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        Ok(Table { name, map: self.take(name)? })
    }
}

/// The programs use none of the kernel's type information. But aya 0.14 parses it all before `btf(None)`
/// can say so, and that sets a small agent's peak memory. So for that call no file can be opened. aya 0.15,
/// which needs Rust 1.98, reads it only when asked.
fn loader_without_btf<'a>() -> nix::Result<EbpfLoader<'a>> {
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
