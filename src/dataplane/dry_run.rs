//! A dataplane that holds nothing.

use std::net::IpAddr;

use super::{Capacity, Counts, Dataplane, Device, LinkEvent, NotInstalled, Protection, Usage, Via};
use crate::model::{Binding, Grant, Member, NodeId, Route, RouteId, SetId, TunnelEnd, WorkloadId};

pub struct DryRun;

impl Dataplane for DryRun {
    fn bind(&mut self, _: WorkloadId, _: Option<Binding>) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn set_members(&mut self, _: SetId, _: &[Member]) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn change_members(
        &mut self,
        _: SetId,
        _: &[Member],
        _: &[WorkloadId],
    ) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn shrink_set(&mut self, _: SetId, _: usize) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn set_node(&mut self, _: NodeId, _: Option<TunnelEnd>) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn set_fence(&mut self, _: Vec<IpAddr>) {}

    fn vouch(&mut self, _: WorkloadId, _: bool) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn has_missed(&self, _: WorkloadId) -> bool {
        false
    }

    fn install(&mut self, _: &RouteId, _: &Route) -> Result<(), NotInstalled> {
        Err(NotInstalled::DryRun)
    }

    fn arm_guards(&mut self) {}

    fn remove(&mut self, _: &RouteId) -> Result<(), NotInstalled> {
        Ok(())
    }

    fn admits(&self, _: Grant) -> bool {
        false
    }

    fn verify(&mut self, _: &RouteId) -> bool {
        true
    }

    fn apply_link_event(&mut self, _: LinkEvent) -> Vec<Via> {
        Vec::new()
    }

    fn is_hooking(&self, _: WorkloadId) -> bool {
        false
    }

    fn take_hooked(&mut self) -> [Vec<Via>; 2] {
        Default::default()
    }

    fn take_over(&mut self) -> Vec<Via> {
        Vec::new()
    }

    fn sweep(&mut self) -> usize {
        0
    }

    fn tidy(&mut self) -> bool {
        false
    }

    fn device(&self, _: WorkloadId) -> Option<Device> {
        None
    }

    fn counts(&self, _: &RouteId) -> Option<Counts> {
        None
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }

    fn capacity(&self) -> Capacity {
        Capacity::UNBOUNDED
    }

    fn protection(&self) -> Protection {
        Protection::default()
    }
}
