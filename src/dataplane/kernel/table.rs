//! Typed access to one hash map.

use std::error::Error;
use std::hash::Hash;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::{collections, io};

use aya::Pod;
use aya::maps::{HashMap, IterableMap, Map, MapData};

use super::layout::FIRST_CAPACITY;
use super::slots;
use crate::dataplane::NotInstalled;

/// A hash map whose errors say why a route is not installed.
pub struct Table<K, V> {
    name: &'static str,
    map: HashMap<MapData, K, V>,
    /// Where it is pinned and the most that it may hold, if it grows. No other handle on it then stays good.
    growth: Option<(PathBuf, u32)>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn new(name: &'static str, map: HashMap<MapData, K, V>) -> Self {
        Self { name, map, growth: None }
    }

    pub fn from_pin(directory: &Path, name: &'static str) -> anyhow::Result<Self> {
        Ok(Self::new(name, Map::HashMap(MapData::from_pin(directory.join(name))?).try_into()?))
    }

    pub fn growing(self, directory: &Path, limit: u32) -> Self {
        Self { growth: Some((directory.into(), limit)), ..self }
    }

    /// For a map that the programs fill, before they do.
    pub fn grow_fully(&mut self) -> Result<(), NotInstalled> {
        self.grow(true).map(|_| self.growth = None)
    }

    /// The same, for this many entries.
    pub fn reserve(&mut self, entries: usize) -> Result<(), NotInstalled> {
        while (self.capacity()? as usize) < entries && self.grow(false)? {}
        Ok(())
    }

    fn capacity(&self) -> Result<u32, NotInstalled> {
        let info = self.map.map().info();
        Ok(info
            .map_err(|error| failure(&format!("ask about the {} map", self.name), error))?
            .max_entries())
    }

    /// Returns whether it has. The second step is the last, since a larger copy would hold up the agent.
    fn grow(&mut self, is_fully: bool) -> Result<bool, NotInstalled> {
        let Some((directory, limit)) = &self.growth else { return Ok(false) };
        let capacity = self.capacity()?;
        if capacity < *limit {
            let is_last = is_fully || capacity > FIRST_CAPACITY;
            let larger = if is_last { *limit } else { (4 * capacity).min(*limit) };
            self.map = slots::enlarge(directory, self.name, &self.map, larger)
                .map_err(|error| failure(&format!("enlarge the {} map", self.name), error))?;
        }
        Ok(capacity < *limit)
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.map.get(key, 0).ok()
    }

    pub fn set(&mut self, key: &K, value: &V) -> Result<(), NotInstalled> {
        let Err(error) = self.map.insert(key, value, 0) else { return Ok(()) };
        match io_error_kind(&error) {
            Some(io::ErrorKind::ArgumentListTooLong) if self.grow(false)? => self.set(key, value),
            Some(io::ErrorKind::ArgumentListTooLong) => Err(NotInstalled::MapFull(self.name)),
            _ => Err(failure(&format!("write the {} map", self.name), error)),
        }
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

    /// Shows every entry, at one system call for hundreds, which aya has no way to make.
    pub fn read_all(&self, mut visit: impl FnMut(&K, &V))
    where
        K: Default,
        V: Default,
    {
        const LOOKUP_BATCH: u32 = 24;
        const BATCH: usize = 512;
        let (mut keys, mut values) = (vec![K::default(); BATCH], vec![V::default(); BATCH]);
        let (descriptor, mut position) = (self.map.map().fd().as_fd().as_raw_fd() as u64, 0u32);
        let (position, mut from) = (&raw mut position as u64, 0);
        loop {
            let [keys_at, values_at] = [keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64];
            let mut request =
                [from, position, keys_at, values_at, BATCH as u64 | descriptor << 32, 0, 0];
            // SAFETY: the kernel writes the count, the position, and at most `BATCH` keys and
            // values of the sizes that aya has checked.
            let has_more = unsafe {
                nix::libc::syscall(
                    nix::libc::SYS_bpf,
                    LOOKUP_BATCH,
                    request.as_mut_ptr(),
                    size_of_val(&request),
                )
            } == 0;
            if has_more || io::Error::last_os_error().kind() == io::ErrorKind::NotFound {
                keys.iter()
                    .zip(&values)
                    .take(request[4] as u32 as usize)
                    .for_each(|(key, value)| visit(key, value));
            }
            if !has_more {
                return;
            }
            from = position;
        }
    }

    pub fn keys(&self) -> Vec<K> {
        self.keys_where(|_| true)
    }

    /// Bounded, because the kernel starts over whenever a program deletes the current key.
    fn keys_where(&self, is_wanted: impl FnMut(&K) -> bool) -> Vec<K> {
        self.map.keys().map_while(Result::ok).take(1 << 21).filter(is_wanted).collect()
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
        let surplus = self.keys_where(|key| !keep(key));
        surplus.iter().filter(|key| self.map.remove(key).is_ok()).count()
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
