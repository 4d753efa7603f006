//! Passes over all hooked interfaces: at the start, in an audit, and to let go of unused ones.

use std::time::Instant;

use tracing::warn;

use super::{Hooked, Interfaces, report};
use crate::dataplane::kernel::attacher::Attached;
use crate::dataplane::kernel::hooks::Hooks;
use crate::dataplane::kernel::layout::INTERFACE_CONFINED;
use crate::dataplane::kernel::maps::Program;
use crate::dataplane::kernel::{LINGER, tunnel};
use crate::dataplane::{Link, Via};

impl Interfaces {
    /// Moves every hooked interface to this agent's programs. Of an earlier agent's other interfaces,
    /// the workloads' linger, to catch late replies, and the rest are unhooked. Returns those that failed.
    pub fn take_over(&mut self) -> Vec<Via> {
        for index in self.hooks.known() {
            if !self.hooked.contains_key(&index)
                && let Some(link) = self.links.get(&index)
                && self.hooks.is_workloads(index)
                && let Ok(id) = self.hooks.register(link, Program::FromWorkload)
            {
                self.hooked.insert(index, Hooked::new(id));
            }
        }
        self.has_taken_over = true;
        // With new maps, a request and its reply must not meet programs of different layouts. So ours
        // lie dormant on every interface, and wake at once.
        let is_dormant = self.settings.get().is_dormant != 0;
        let attach = if is_dormant { Hooks::stage } else { Hooks::attach };
        if !is_dormant {
            self.hooks.replace_former();
        }
        let mut failed = Vec::new();
        for link in self.hooked_links() {
            let program = self.program(&link.name);
            if attach(&mut self.hooks, &link, program).is_err() {
                self.hooked.remove(&link.index);
                failed.push(self.via(link.name));
            }
        }
        report(self.settings.change(|settings| settings.is_dormant = 0));
        self.hooks.replace_former();
        for index in self.hooks.known() {
            // One that could not be hooked keeps the earlier agent's program.
            let is_confined = self.hooks.id_of(index).is_some()
                && self.hooks.has_standing(index, INTERFACE_CONFINED);
            if !self.hooked.contains_key(&index) && !is_confined {
                self.hooks.remove(index);
            }
        }
        failed
    }

    /// Attaches the program again wherever someone removed it. Returns how often that was.
    pub fn repair(&mut self) -> usize {
        let mut repairs = 0;
        // What is being hooked is not missing, and waiting for the programs would hold up the agent.
        let is_idle = self.hooks.attacher.is_idle();
        for link in self.hooked_links().into_iter().filter(|_| is_idle) {
            if self.hooks.attacher.is_pending(link.index) {
                continue;
            }
            let is_producers =
                self.hooked.get(&link.index).is_some_and(|hooked| hooked.is_producers);
            let egress = is_producers.then_some(Program::TowardWorkload);
            for program in [self.program(&link.name)].into_iter().chain(egress) {
                if self.hooks.attach(&link, program) == Ok(Attached::Afresh) {
                    warn!(interface = ?link.name, "the program was missing from an interface");
                    repairs += 1;
                }
            }
        }
        repairs
    }

    pub fn tidy(&mut self) {
        self.hooked.retain(|index, hooked| {
            let name = self.links.get(index).map(|link| &link.name);
            let is_wanted = name.is_some_and(|name| {
                self.named.contains(name) || self.fabric.contains(name) || tunnel::is_device(name)
            });
            let stays = is_wanted
                || self.hooks.has_standing(*index, INTERFACE_CONFINED)
                || hooked.unwanted_since.get_or_insert_with(Instant::now).elapsed() < LINGER;
            if !stays {
                self.hooks.remove(*index);
            }
            stays
        });
    }

    fn hooked_links(&self) -> Vec<Link> {
        self.hooked.keys().filter_map(|index| self.links.get(index)).cloned().collect()
    }
}
