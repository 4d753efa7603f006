//! Chooses the fabric interface to send on.

use super::Interfaces;
use crate::dataplane::NotInstalled;

impl Interfaces {
    /// The ifindex of the fabric interface that is sent on.
    pub fn uplink(&mut self) -> Result<u32, NotInstalled> {
        self.uplink
            .filter(|index| self.hooked.contains_key(index))
            .map_or_else(|| self.choose_uplink(), Ok)
    }

    /// Receives on every fabric interface, and sends on the first that is running.
    pub(super) fn choose_uplink(&mut self) -> Result<u32, NotInstalled> {
        let mut best = Err(NotInstalled::NoFabric);
        for name in self.fabric.clone().iter().rev() {
            let is_running = self.link(name).is_some_and(|link| link.running);
            let hooked = self.hook(name);
            if best.is_err() || hooked.is_ok() && is_running {
                best = hooked;
            }
        }
        let (link, id) = best?;
        self.settings.change(|settings| settings.uplink = id)?;
        Ok(*self.uplink.insert(link.index))
    }
}
