//! Opens the maps, and carries over what an earlier agent left in those of another layout or size.

use std::fs;
use std::path::Path;

use anyhow::Context;
use aya::Pod;
use aya::maps::{MapData, MapInfo};
use tracing::{info, warn};

use super::Options;
use super::layout::{
    Counters, FormerFlow, Guard, Interface, Route, RouteKey, SLOTS_PER_BLOCK, Tuple,
};
use super::maps::{Loaded, Table};
use super::pins::Pins;
use super::switches::Switches;

/// Room for an earlier agent's routes beside this one's, however few `--max-routes` allows.
const SMALLEST_MAP: u32 = 1 << 16;
/// The size of a route in layout 2, of which only the keys are read.
const FORMER_ROUTE: usize = 496;

pub struct Opened {
    pub loaded: Loaded,
    pub former_routes: Vec<RouteKey>,
    pub former_flows: Option<Table<Tuple, FormerFlow>>,
}

/// A route has a guard at each end, and most routes share theirs.
pub fn max_guards(max_routes: u32) -> u32 {
    max_routes.max(SMALLEST_MAP) * 2
}

pub fn open(pins: &Pins, options: &Options) -> anyhow::Result<Opened> {
    pins.prepare()?;
    let maps = pins.maps();
    let earlier = Switches::left_in(&maps).context("cannot read an earlier agent's settings")?;
    // Maps that never carried a packet hold nothing that is worth keeping.
    let is_new = earlier.max_flows == 0 || earlier.is_dormant != 0;
    let former = pins.former_maps()?.filter(|_| is_new || earlier.has_former_flows != 0);
    if is_new {
        for folder in [&maps, &pins.links().staged] {
            fs::remove_dir_all(folder).and_then(|()| fs::create_dir(folder))?;
        }
    }
    let upgraded = former.as_deref().filter(|_| is_new);
    if let Some(former) = upgraded {
        // Flows hold the IDs that it gives to interfaces.
        MapData::from_pin(former.join("devices"))?.pin(maps.join("devices"))?;
    }

    let routes = options.max_routes.max(SMALLEST_MAP);
    let flows = match capacity(&maps, "flows") {
        Some(held) if held < options.max_flows => {
            warn!(
                held,
                "--max-flows cannot grow under open flows; it will after a reboot or `cleanup`"
            );
            held
        }
        _ => options.max_flows,
    };
    let sizes = [
        ("routes", routes),
        // Room for a route's new counters beside its old ones.
        ("counters", routes * 2),
        ("guards", max_guards(routes)),
        ("flows", flows),
        ("choices", flows),
        ("blocks", flows.div_ceil(SLOTS_PER_BLOCK as u32)),
    ];
    let small_routes = outgrown::<RouteKey, Route>(&maps, sizes[0])?;
    let small_counters = outgrown::<u64, Counters>(&maps, sizes[1])?;
    let small_guards = outgrown::<Guard, u8>(&maps, sizes[2])?;
    let loaded =
        Loaded::open(&maps, &sizes, former.as_deref()).context("cannot load the eBPF programs")?;
    small_routes.map(|old| copy(&old, &maps, "routes", |it| it)).transpose()?;
    small_counters.map(|old| copy(&old, &maps, "counters", |it| it)).transpose()?;
    small_guards.map(|old| copy(&old, &maps, "guards", |it| it)).transpose()?;
    let former_routes = upgraded.map(|former| convert(former, &maps)).transpose()?;

    Switches::open(&maps)?.change(|settings| {
        settings.max_flows = flows;
        settings.max_consumer_flows = options.max_consumer_flows;
        settings.is_dormant = is_new.into();
        settings.has_former_flows = former.is_some().into();
        settings.is_observed = 0;
    })?;
    Ok(Opened {
        loaded,
        former_routes: former_routes.unwrap_or_default(),
        former_flows: former.map(|former| Table::from_pin(&former, "flows")).transpose()?,
    })
}

fn capacity(maps: &Path, name: &str) -> Option<u32> {
    MapInfo::from_pin(maps.join(name)).ok().map(|info| info.max_entries())
}

/// Unpins a map that is too small. The programs that use it keep it alive.
fn outgrown<K: Pod, V: Pod>(
    maps: &Path,
    (name, size): (&'static str, u32),
) -> anyhow::Result<Option<Table<K, V>>> {
    if capacity(maps, name).is_none_or(|held| held >= size) {
        return Ok(None);
    }
    let table = Table::from_pin(maps, name)?;
    fs::remove_file(maps.join(name))?;
    Ok(Some(table))
}

/// Copies what layout 2 knows, except its flows, and returns the keys of its routes.
fn convert(former: &Path, maps: &Path) -> anyhow::Result<Vec<RouteKey>> {
    info!("carrying over the maps of layout 2");
    let interface = |[id, mtu, bridge, is_fabric]: [u32; 4]| Interface {
        id,
        mtu,
        bridge,
        is_workloads: (is_fabric == 0).into(),
        ..Interface::default()
    };
    let counters =
        |[requests, replies, drops]: [u64; 3]| Counters { requests, replies, drops, flows: 0 };
    copy::<u32, _, _>(&Table::from_pin(former, "interfaces")?, maps, "interfaces", interface)?;
    copy::<u64, _, _>(&Table::from_pin(former, "counters")?, maps, "counters", counters)?;
    copy::<Guard, u8, _>(&Table::from_pin(former, "guards")?, maps, "guards", |it| it)?;
    Ok(Table::<RouteKey, [u8; FORMER_ROUTE]>::from_pin(former, "routes")?.keys())
}

fn copy<K: Pod, Old: Pod, New: Pod>(
    old: &Table<K, Old>,
    maps: &Path,
    name: &'static str,
    convert: impl Fn(Old) -> New,
) -> anyhow::Result<()> {
    let mut new = Table::<K, New>::from_pin(maps, name)?;
    for (key, value) in old.keys().into_iter().filter_map(|key| Some((key, old.get(&key)?))) {
        new.set(&key, &convert(value))?;
    }
    Ok(())
}
