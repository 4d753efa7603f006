//! Loads the compiled object, and hands out its programs and maps.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use aya::maps::{Map, MapError};
use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader, Pod, VerifierLogLevel};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use strum::IntoEnumIterator;

use super::slots;
use super::table::Table;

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

pub struct Loaded {
    object: Ebpf,
    directory: PathBuf,
}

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
        let mut loaded = Self { object: loader.load(OBJECT)?, directory: directory.into() };
        slots::fill_all(directory)?;
        for program in Program::iter() {
            loaded.program(program)?.load()?;
        }
        Ok(loaded)
    }

    pub fn program(&mut self, program: Program) -> anyhow::Result<&mut SchedClassifier> {
        let name: &str = program.into();
        Ok(self
            .object
            .program_mut(name)
            .with_context(|| format!("no program {name}"))?
            .try_into()?)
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
        Ok(self.object.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
    }

    /// The kernel reads and writes a trie's entries as it does a hash map's.
    pub fn trie<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        let Some(Map::LpmTrie(data)) = self.object.take_map(name) else {
            anyhow::bail!("no trie {name}")
        };
        Ok(Table::new(name, Map::HashMap(data).try_into()?))
    }

    pub fn table<K: Pod, V: Pod>(&mut self, name: &'static str) -> anyhow::Result<Table<K, V>> {
        Ok(Table::new(name, self.take(name)?))
    }

    pub fn growing<K: Pod, V: Pod>(
        &mut self,
        name: &'static str,
        limit: u32,
    ) -> anyhow::Result<Table<K, V>> {
        Ok(self.table(name)?.growing(&self.directory, limit))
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
