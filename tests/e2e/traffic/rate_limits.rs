//! A route's limit on new flows.

use std::time::Instant;

use lab::{Family::V4, Lab, Traffic};

use crate::harness::scenarios;
use crate::site::{Site, Source};

scenarios! {
    [Root] => a_limit_holds_for_each_pod_and_spares_open_connections;
}

fn a_limit_holds_for_each_pod_and_spares_open_connections(lab: &Lab) {
    const LIMIT: f64 = 50.0;
    let mut site = Site::new(lab, Source::Pods);
    lab.api.apply(&site.grants[0].clone().set("/spec/limits/newFlowsPerSecond", LIMIT as u32));
    site.start(&[]);
    let (_producer, [greedy, modest]) =
        (site.producer(1, "resolver"), [site.consumer(0, "greedy"), site.consumer(0, "modest")]);
    site.settle();
    let started = Instant::now();
    let open = [Traffic::tcp(&greedy, V4.frontend()), Traffic::udp(&greedy, V4.frontend())];
    // Both families draw on one allowance.
    for port in 0..2_000 {
        greedy
            .udp(10_000 + port, lab::Family::BOTH[usize::from(port % 2)].frontend())
            .send(b"")
            .unwrap();
    }
    let opened = site.agents[0].metric("serviceroute_route_flows_total");
    assert!(
        (LIMIT..=LIMIT * (1.0 + started.elapsed().as_secs_f64())).contains(&opened),
        "{opened}"
    );
    assert_eq!(opened + site.packets("rate_limited"), 2_002.0);
    let drops = site.agents[0].metric(r#"serviceroute_route_drops_total{route="dns"}"#);
    assert_eq!(drops, site.packets("rate_limited"));
    (0..LIMIT as u32).for_each(|_| drop(modest.ask(V4.frontend())));
    open.into_iter().for_each(Traffic::assert_none_lost);
}
