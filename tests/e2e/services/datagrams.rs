//! Where a UDP socket's datagrams go.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};

use lab::dns::{self, Answer, Resolver, WHOAMI};
use lab::pods::{route, service, slices};
use lab::{Family, Family::V4, Lab, PATIENCE};

use super::{apply_fully, pod_site};
use crate::harness::scenarios;
use crate::site::{Site, dialling};

scenarios! {
    [Root] =>
        a_socket_follows_a_new_target_port_and_a_new_address,
        a_socket_stays_with_its_producer_while_that_serves,
                        a_new_socket_with_an_old_port_goes_where_new_ones_do,
        a_quiet_socket_keeps_its_producer_among_many_queries,
        a_socket_reaches_a_real_address_again_once_its_route_is_deleted;
    [Root, WholeMachine] => first_datagrams_from_two_processors_all_reach_one_producer;
}

#[track_caller]
fn ask(socket: &UdpSocket) -> Answer {
    dns::ask(socket, WHOAMI, PATIENCE / 4).unwrap()
}

fn a_socket_follows_a_new_target_port_and_a_new_address(lab: &Lab) {
    let site = pod_site(lab);
    let (producer, consumers) = (site.producer(0, "resolver"), site.consumers());
    let sockets: Vec<_> =
        dialling(&consumers).map(|(web, family)| (web.udp(0, family.frontend()), family)).collect();
    let assert_reach =
        |pod: &lab::objects::Object, port, backend: &dyn Fn(Family) -> SocketAddr| {
            let slices = slices(&service("dns/resolver"), &[(pod, "ready")]);
            for slice in slices.map(|slice| slice.set("/ports/0/port", port)) {
                apply_fully(&site, "EndpointSlice", || _ = lab.api.apply(&slice));
            }
            for (socket, family) in &sockets {
                assert_eq!(ask(socket).service, SocketAddr::new(backend(*family).ip(), port));
            }
        };
    sockets.iter().for_each(|(socket, _)| _ = ask(socket));
    let _other_port = Family::BOTH.map(|family| {
        Resolver::start(&producer, "resolver", (producer.backend(family).ip(), 5354).into())
    });
    assert_reach(&producer.object, 5354, &|family| producer.backend(family));

    // The same pod, in a new sandbox.
    producer.unplug();
    let reborn = lab.pod(&site.nodes[0], "dns/resolver").serving();
    assert_reach(reborn.object(), 5353, &|family| reborn.backend(family));
}

fn a_socket_stays_with_its_producer_while_that_serves(lab: &Lab) {
    let site = pod_site(lab);
    let (far, web) = (site.producer(1, "far"), site.consumer(0, "web"));
    site.settle();
    let sockets: Vec<_> = (0..20).map(|_| web.udp(0, V4.frontend())).collect();
    let assert_reach =
        |name| sockets.iter().for_each(|socket| assert_eq!(ask(socket).producer, name));
    assert_reach("far");
    let query = web.new_udp(V4.frontend());
    ask(&query);
    let near = site.producer(0, "near");
    site.settle();
    assert_eq!(web.ask(V4.frontend()).producer, "near");
    assert_reach("far");
    site.terminate(&far);
    site.settle();
    assert_reach("far");
    // It looks like a new socket that was given the port of a finished query.
    assert_eq!(ask(&query).producer, "near");
    lab.api.apply_all(slices(
        &service("dns/resolver"),
        &[(&far.object, "unready"), (&near.object, "ready")],
    ));
    site.settle();
    assert_reach("near");
}

fn a_new_socket_with_an_old_port_goes_where_new_ones_do(lab: &Lab) {
    let site = pod_site(lab);
    let (_far, web) = (site.producer(1, "far"), site.consumer(0, "web"));
    site.settle();
    let assert_reach = |name| {
        for family in Family::BOTH {
            let socket = web.udp(4000, family.frontend());
            (0..3).for_each(|_| assert_eq!(ask(&socket).producer, name));
        }
    };
    assert_reach("far");
    let _near = site.producer(0, "near");
    site.settle();
    assert_reach("near");
}

fn a_quiet_socket_keeps_its_producer_among_many_queries(lab: &Lab) {
    let site = pod_site(lab);
    let (_far, web) = (site.producer(1, "far"), site.consumer(0, "web"));
    site.settle();
    let socket = web.udp(0, V4.frontend());
    (0..3).for_each(|_| _ = ask(&socket));
    let _near = site.producer(0, "near");
    site.settle();
    for _ in 0..2 {
        // Long enough for an answered query's flow to be reused.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        (0..600).for_each(|_| _ = web.ask(V4.frontend()));
    }
    assert_eq!(ask(&socket).producer, "far");
}

fn a_socket_reaches_a_real_address_again_once_its_route_is_deleted(lab: &Lab) {
    let node = lab.pod_node("node-a");
    let [real, other] = ["dns/real", "dns/other"].map(|key| lab.pod(&node, key).serving());
    lab.serve("dns/other", &[(&other, "ready")]);
    let (web, agent) = (lab.pod(&node, "shop/web"), lab.pod_agent(&node).start());
    let ports = ["UDP", "TCP"]
        .map(|protocol| serde_json::json!({"protocol": protocol, "port": 5353, "servicePort": 53}));
    let route = route("takeover", "dns/other")
        .set("/spec/addresses", real.addresses())
        .set("/spec/ports", ports);
    let route = lab.api.apply(
        &route.set("/spec/from/namespaceSelector/matchLabels/kubernetes.io~1metadata.name", "shop"),
    );
    agent.wait_for_pod(&web, 1);
    let sockets = Family::BOTH.map(|family| web.udp(0, real.backend(family)));
    sockets.iter().for_each(|socket| assert_eq!(ask(socket).producer, "other"));
    lab.api.delete(&route);
    lab::until_eq(|| agent.metric(r#"serviceroute_map_entries{map="routes"}"#), 0.0);
    sockets.iter().for_each(|socket| assert_eq!(ask(socket).producer, "real"));
}

fn first_datagrams_from_two_processors_all_reach_one_producer(lab: &Lab) {
    const SOCKETS: usize = 500;
    Site::each(lab, |site| {
        let mut producers = [site.producer(0, "one"), site.producer(0, "other")];
        let consumers = site.consumers();
        let servers = producers.each_mut().map(|producer| {
            producer.servers.clear();
            let server = producer.bind(producer.backend(V4));
            server.set_nonblocking(true).map(|()| server).unwrap()
        });
        for socket in
            consumers.iter().flat_map(|web| (0..SOCKETS).map(|_| web.udp(0, V4.frontend())))
        {
            let waiting = AtomicUsize::new(2);
            let send = || {
                waiting.fetch_sub(1, Ordering::SeqCst);
                while waiting.load(Ordering::SeqCst) > 0 {
                    std::hint::spin_loop();
                }
                socket.send(b"first").unwrap();
            };
            std::thread::scope(|scope| _ = [(); 2].map(|()| scope.spawn(send)));
            let mut arrivals = Vec::new();
            lab::within(PATIENCE / 4, || {
                for (place, server) in servers.iter().enumerate() {
                    arrivals.extend(std::iter::from_fn(|| {
                        Some((place, server.recv_from(&mut [0; 8]).ok()?.1))
                    }));
                }
                if arrivals.len() == 2 { Ok(()) } else { Err(arrivals.clone()) }
            });
            assert_eq!(arrivals[0], arrivals[1]);
        }
    });
}
