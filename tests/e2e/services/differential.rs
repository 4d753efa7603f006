//! The route beside the real kube-proxy.

use lab::{Lab, differential};

use crate::harness::{BINARY, scenarios};

scenarios! {
    [Root, Program("nft"), Kubernetes("kube-proxy"), Kubernetes("kube-controller-manager")] =>
        random_changes_fare_as_under_kube_proxy,
        every_combination_of_conditions_fares_as_under_kube_proxy;
}

fn random_changes_fare_as_under_kube_proxy() {
    let seen = differential::compare(&Lab::start(BINARY), 1, 40);
    println!("{seen:#?}");
    for outcome in [
        "an old socket stays",
        "an old socket moves",
        "a connection goes on",
        "new sockets reach several",
    ] {
        assert!(seen.contains_key(outcome), "{seen:?}");
    }
}

fn every_combination_of_conditions_fares_as_under_kube_proxy() {
    let seen = differential::compare_conditions(&Lab::start(BINARY));
    println!("{seen:#?}");
    assert!(
        seen.contains_key("an old socket stays") && seen.contains_key("an old socket moves"),
        "{seen:?}"
    );
}
