//! Whether this process and this kernel can run the dataplane. Distributions backport what it uses,
//! so the kernel's version says nothing.

use anyhow::{Context, ensure};
use aya::programs::{ProgramError, ProgramType, SchedClassifier, TcAttachType};
use aya::sys::{BpfHelper, is_helper_supported};
use nix::errno::Errno;
use rustix::thread::{CapabilitySet, capabilities};

pub const NEEDS_PRIVILEGES: &str = "the dataplane needs the BPF, NET_ADMIN and PERFMON capabilities; \
    run as root, or pass --dry-run to plan without them";

/// The newest of those that the programs call.
const HELPERS: [(BpfHelper, &str); 4] = [
    (BpfHelper::BPF_FUNC_ktime_get_boot_ns, "bpf_ktime_get_boot_ns"),
    (BpfHelper::BPF_FUNC_ringbuf_reserve, "bpf_ringbuf_reserve"),
    (BpfHelper::BPF_FUNC_redirect_neigh, "bpf_redirect_neigh"),
    (BpfHelper::BPF_FUNC_redirect_peer, "bpf_redirect_peer"),
];

/// Asked first, because what is missing shows only later and as any of several errors.
pub fn check() -> anyhow::Result<()> {
    let effective =
        capabilities(None).context("cannot read this process's capabilities")?.effective;
    let has = |wanted| effective.contains(wanted);
    let may_load =
        has(CapabilitySet::BPF | CapabilitySet::PERFMON) || has(CapabilitySet::SYS_ADMIN);
    ensure!(may_load && has(CapabilitySet::NET_ADMIN), NEEDS_PRIVILEGES);

    let is_missing =
        |helper| matches!(is_helper_supported(ProgramType::SchedClassifier, helper), Ok(false));
    let helpers =
        HELPERS.into_iter().filter(|&(helper, _)| is_missing(helper)).map(|(_, name)| name);
    let missing: Vec<_> = lacks_tcx().then_some("tcx").into_iter().chain(helpers).collect();
    ensure!(
        missing.is_empty(),
        "this kernel lacks {}; the dataplane needs what Linux has from 6.6, and RHEL from 9.4",
        missing.join(", ")
    );
    Ok(())
}

fn lacks_tcx() -> bool {
    matches!(
        SchedClassifier::query_tcx("lo", TcAttachType::Ingress),
        Err(ProgramError::SyscallError(error)) if error.io_error.raw_os_error() == Some(Errno::EINVAL as i32)
    )
}
