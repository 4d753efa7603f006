//! What a tenant's objects cost an agent that no route of theirs concerns.

use lab::Lab;
use lab::pods::{route, service};

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root] => a_page_of_large_objects_is_never_held_whole;
}

fn a_page_of_large_objects_is_never_held_whole() {
    let lab = &Lab::start(BINARY);
    let node = lab.pod_node("node-a");
    // With so many, every Service is listed.
    lab.api.apply_all((0..9).map(|it| route(&format!("route-{it}"), &format!("dns/service-{it}"))));
    let peak_kibibytes = || lab.pod_agent(&node).start().process.status("VmHWM");
    let before = peak_kibibytes();
    // 50 MB in all.
    let large = |number| {
        service(&format!("tenant/large-{number}"))
            .set("/metadata/annotations/a", "a".repeat(250_000))
    };
    lab.api.apply_all((0..200).map(large));
    let after = peak_kibibytes();
    assert!(after < before + 16 * 1024, "from {before} to {after} KiB");
}
