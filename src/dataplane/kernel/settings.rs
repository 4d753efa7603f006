//! The one entry of the `settings` map. Its holders share a thread, so each can change its own fields.

use std::path::Path;

use aya::maps::{Array, Map, MapData};

use super::layout::Settings;
use super::table::failure;
use crate::dataplane::NotInstalled;

pub struct SettingsMap(Array<MapData, Settings>);

impl SettingsMap {
    pub fn open(maps: &Path) -> anyhow::Result<Self> {
        Ok(Self(Map::Array(MapData::from_pin(maps.join("settings"))?).try_into()?))
    }

    /// All zero if no agent has been here. Taking an error for that would discard its flows.
    pub fn left_in(maps: &Path) -> anyhow::Result<Settings> {
        match maps.join("settings").try_exists()? {
            true => Ok(Self::open(maps)?.0.get(&0, 0)?),
            false => Ok(Settings::default()),
        }
    }

    pub fn get(&self) -> Settings {
        self.0.get(&0, 0).unwrap_or_default()
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Settings)) -> Result<(), NotInstalled> {
        let changed = self.0.get(&0, 0).and_then(|mut settings| {
            change(&mut settings);
            self.0.set(0, settings, 0)
        });
        changed.map_err(|error| failure("change the dataplane's settings", error))
    }
}
