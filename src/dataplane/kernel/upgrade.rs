//! Opens the maps, and carries over what an earlier agent left in those of another layout or size.

use std::fs;
use std::path::Path;

use anyhow::Context;
use aya::Pod;
use aya::maps::MapInfo;
use tracing::{info, warn};

use super::Options;
use super::layout::{Affinity, Caller, Counters, Guard, Route, RouteKey, SLOTS_PER_BLOCK};
use super::maps::{Loaded, Table};
use super::pins::Pins;
use super::settings::SettingsMap;

/// Room for an earlier agent's routes beside this one's, however few `--max-routes` allows.
const SMALLEST_MAP: u32 = 1 << 16;
/// The last release's.
const PREVIOUS_LAYOUT: u32 = 3;

/// A route has a guard at each end, and most routes share theirs.
pub fn max_guards(max_routes: u32) -> u32 {
    max_routes.max(SMALLEST_MAP) * 2
}

pub fn open(pins: &Pins, options: &Options) -> anyhow::Result<Loaded> {
    pins.prepare()?;
    let maps = pins.maps();
    let has_carried = |maps: &Path| {
        let settings =
            SettingsMap::left_in(maps).context("cannot read an earlier agent's settings")?;
        anyhow::Ok(settings.max_flows != 0 && settings.is_dormant == 0)
    };
    // Maps that never carried a packet hold nothing that is worth keeping.
    if !has_carried(&maps)? {
        for folder in [&maps, &pins.links().staged] {
            fs::remove_dir_all(folder).and_then(|()| fs::create_dir(folder))?;
        }
        let previous = pins.maps_of(PREVIOUS_LAYOUT);
        if has_carried(&previous)? {
            adopt(&previous, &maps).context("cannot take over the last release's maps")?;
        }
    }
    let is_new = !has_carried(&maps)?;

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
        ("affinities", routes),
        ("callers", routes),
        ("flows", flows),
        ("details", flows),
        ("choices", flows),
        ("blocks", flows.div_ceil(SLOTS_PER_BLOCK as u32)),
    ];
    let small_routes = outgrown::<RouteKey, Route>(&maps, sizes[0])?;
    let small_counters = outgrown::<u64, Counters>(&maps, sizes[1])?;
    let small_guards = outgrown::<Guard, u8>(&maps, sizes[2])?;
    let small_affinities = outgrown::<u64, Affinity>(&maps, sizes[3])?;
    let small_callers = outgrown::<u64, Caller>(&maps, sizes[4])?;
    let loaded = Loaded::open(&maps, &sizes, options.tunnel_port.unwrap_or(0))
        .context("cannot load the eBPF programs")?;
    small_routes.map(|old| copy(&old, &maps, "routes")).transpose()?;
    small_counters.map(|old| copy(&old, &maps, "counters")).transpose()?;
    small_affinities.map(|old| copy(&old, &maps, "affinities")).transpose()?;
    small_callers.map(|old| copy(&old, &maps, "callers")).transpose()?;
    small_guards.map(|old| copy(&old, &maps, "guards")).transpose()?;
    SettingsMap::open(&maps)?.change(|settings| {
        settings.max_flows = flows;
        settings.max_consumer_flows = options.max_consumer_flows;
        settings.is_dormant = is_new.into();
        settings.is_observed = options.has_flow_log.into();
    })?;
    Ok(loaded)
}

/// The last release's entries mean the same as ours, so its programs and ours can share its maps while
/// the links are switched, and no flow needs copying.
fn adopt(previous: &Path, maps: &Path) -> std::io::Result<()> {
    const UNCHANGED: [&str; 15] = [
        "interfaces",
        "workloads",
        "nodes",
        "routes",
        "guards",
        "sets",
        "picks",
        "members",
        "devices",
        "flows",
        "choices",
        "blocks",
        "accounts",
        "ring",
        "fragments",
    ];
    // The settings go last, since they say that the folder is whole.
    const LAST: [(&str, &str); 3] =
        [("paces", "rate_limits"), ("strangers", "direct_ports"), ("settings", "settings")];
    info!("taking over the maps of layout {PREVIOUS_LAYOUT}");
    let mut names = UNCHANGED.map(|name| (name, name)).into_iter().chain(LAST);
    names.try_for_each(|(old, new)| fs::hard_link(previous.join(old), maps.join(new)))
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

fn copy<K: Pod, V: Pod>(old: &Table<K, V>, maps: &Path, name: &'static str) -> anyhow::Result<()> {
    let mut new = Table::from_pin(maps, name)?;
    for (key, value) in old.keys().into_iter().filter_map(|key| Some((key, old.get(&key)?))) {
        new.set(&key, &value)?;
    }
    Ok(())
}
