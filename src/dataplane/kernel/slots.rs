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

/// Puts each pinned map in its slot. The kernel makes every such write wait for all CPUs, so they go together.
pub fn fill_all(maps: &Path) -> anyhow::Result<()> {
    let pins = fs::read_dir(maps)?.map(|pin| Ok(pin?.file_name().to_string_lossy().into_owned()));
    let pins: Vec<String> = pins.collect::<std::io::Result<_>>()?;
    thread::scope(|scope| {
        let names = pins.iter().filter_map(|pin| pin.strip_suffix(SUFFIX));
        let writers: Vec<_> = names
            .map(|name| scope.spawn(move || fill(maps, name, &MapData::from_pin(maps.join(name))?)))
            .collect();
        writers
            .into_iter()
            .try_for_each(|writer| writer.join().expect("it only makes system calls"))
    })
}

/// A slot is written with a descriptor and read as an ID, like an array of numbers.
fn fill(maps: &Path, name: &str, map: &MapData) -> anyhow::Result<()> {
    let slot = MapData::from_pin(maps.join(name.to_owned() + SUFFIX))?;
    let mut slot: Array<_, u32> = Map::Array(slot).try_into()?;
    if slot.get(&0, 0).ok() != Some(map.info()?.id()) {
        let descriptor = map.fd().as_fd().as_raw_fd() as u32;
        slot.set(0, descriptor, 0)
            .with_context(|| format!("cannot put the {name} map in its slot"))?;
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
