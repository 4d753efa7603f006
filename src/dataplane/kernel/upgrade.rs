//! Opens the maps, and carries over what an earlier agent left in those of another layout.

use std::fs;
use std::path::Path;

use anyhow::Context;
use aya::maps::MapInfo;
use tracing::{info, warn};

use super::Options;
use super::layout::SLOTS_PER_BLOCK;
use super::maps::Loaded;
use super::pins::Pins;
use super::settings::SettingsMap;

/// Room for an earlier agent's routes beside this one's, however few `--max-routes` allows.
const SMALLEST_MAP: u32 = 1 << 16;
/// The last release's.
const PREVIOUS_LAYOUT: u32 = 3;

pub fn max_entries(max_routes: u32) -> u32 {
    max_routes.max(SMALLEST_MAP)
}

/// A route has a guard at each end, and most routes share theirs.
pub fn max_guards(max_routes: u32) -> u32 {
    max_entries(max_routes) * 2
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
    // Each CPU keeps up to 128 of an LRU map's entries to itself.
    let recent = (aya::util::nr_cpus().map_err(|(_, error)| error)? as u32 * 256).max(1024);
    let sizes = [
        ("flows", flows),
        ("choices", flows),
        ("blocks", flows.div_ceil(SLOTS_PER_BLOCK as u32)),
        ("fragments", 2 * recent),
        ("visible_ports", recent),
    ];
    let loaded = Loaded::open(&maps, &sizes, options.tunnel_port.unwrap_or(0))
        .context("cannot load the eBPF programs")?;
    SettingsMap::open(&maps)?.change(|settings| {
        settings.max_flows = flows;
        settings.max_consumer_flows = options.max_consumer_flows;
        settings.is_dormant = is_new.into();
        settings.is_observed &= u32::from(options.has_flow_log);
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
