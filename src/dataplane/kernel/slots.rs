//! The maps that grow. The programs find each through a slot, which is a map that holds one map.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::thread;

use anyhow::Context;
use aya::Pod;
use aya::maps::{Array, HashMap, IterableMap, Map, MapData};

const SUFFIX: &str = "_slot";
const NO_PREALLOC: u32 = 1;

/// Puts each pinned map in its slot.
pub fn fill_all(maps: &Path) -> anyhow::Result<()> {
    for pin in fs::read_dir(maps)? {
        if let Some(name) = pin?.file_name().to_string_lossy().strip_suffix(SUFFIX) {
            fill(maps, name, &MapData::from_pin(maps.join(name))?)?;
        }
    }
    Ok(())
}

/// A slot is written with a descriptor and read as an ID, like an array of numbers.
fn fill(maps: &Path, name: &str, map: &MapData) -> anyhow::Result<()> {
    let open = || -> anyhow::Result<Array<MapData, u32>> {
        Ok(Map::Array(MapData::from_pin(maps.join(name.to_owned() + SUFFIX))?).try_into()?)
    };
    let (slot, id) = (open()?, map.info()?.id());
    let is_filled = || slot.get(&0, 0).is_ok_and(|held| held == id);
    if is_filled() {
        return Ok(());
    }
    // The write holds at once, and then waits many milliseconds for every CPU. The agent must not.
    let (mut writable, descriptor) = (open()?, map.fd().as_fd().try_clone_to_owned()?);
    let write = move || writable.set(0, descriptor.as_raw_fd() as u32, 0);
    let writer = thread::Builder::new().spawn(write)?;
    while !is_filled() {
        if writer.is_finished() {
            let written = writer.join().expect("it only makes a system call");
            return written.with_context(|| format!("cannot put the {name} map in its slot"));
        }
        thread::yield_now();
    }
    Ok(())
}

/// Replaces the map by a copy with this capacity. What the programs write meanwhile is lost.
pub fn enlarge<K: Pod, V: Pod>(
    maps: &Path,
    name: &str,
    old: &HashMap<MapData, K, V>,
    capacity: u32,
) -> anyhow::Result<HashMap<MapData, K, V>> {
    let mut new = HashMap::create(capacity, NO_PREALLOC)?;
    for (key, value) in old.iter().flatten() {
        new.insert(key, value, 0)?;
    }
    let pin = maps.join(format!("{name}_next"));
    // An earlier agent may have died here. If it died later, the next fills the slot from the pin.
    let _ = fs::remove_file(&pin);
    new.map().pin(&pin)?;
    fill(maps, name, new.map())?;
    fs::rename(pin, maps.join(name))?;
    Ok(new)
}
