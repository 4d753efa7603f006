//! Upgrades, against the last release's own binary.

use std::fs;
use std::net::TcpStream;

use itertools::Itertools;
use lab::{Agent, Family, Lab, PATIENCE, Traffic, assets, dns, until_eq};
use socket2::{Domain, Socket, Type};

use crate::harness::scenarios;
use crate::site::{Member, Site, Source, dialling};

scenarios! {
    [Root, Release] =>
        an_upgrade_from_the_release_keeps_every_connection_and_guard,
        nodes_of_the_release_and_of_this_build_carry_each_others_traffic;
    [Root] => changing_max_routes_keeps_every_connection;
}

fn released(site: &Site<'_>, node: usize) -> Agent {
    let agent = site.setup(node).binary(&assets::release()).start();
    // It is by its Lease that newer agents know of it.
    lab::until(
        || agent.metric(r#"serviceroute_lease_writes_total{result="success"}"#),
        |&writes| writes > 0.0,
    );
    agent
}

/// Consumers share an address, so all but one of these have another port at the producer.
fn connect_from_one_port(consumers: &[Member]) -> Vec<TcpStream> {
    let connect = |(web, family): (&Member, Family)| {
        let server = family.frontend();
        let socket = web
            .netns
            .enter(|| Socket::new(Domain::for_address(server), Type::STREAM, None))
            .unwrap();
        let any = if server.is_ipv4() { "0.0.0.0:4004" } else { "[::]:4006" };
        socket.bind(&any.parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
        socket
            .connect_timeout(&server.into(), PATIENCE)
            .and(socket.set_read_timeout(Some(PATIENCE)))
            .unwrap();
        socket.into()
    };
    dialling(consumers).map(connect).collect()
}

fn ports_seen(streams: &mut [TcpStream]) -> Vec<u16> {
    streams.iter_mut().map(|stream| dns::ask_over(stream).unwrap().client.port()).collect()
}

fn steady(consumers: &[Member]) -> Vec<Traffic> {
    let kinds = [Traffic::tcp, Traffic::udp, Traffic::from_new_ports];
    dialling(consumers)
        .flat_map(|(web, family)| kinds.map(|start| start(web, family.frontend())))
        .collect()
}

fn an_upgrade_from_the_release_keeps_every_connection_and_guard(lab: &Lab) {
    for source in Source::ALL {
        upgrade(Site::new(lab, source));
        lab.reset();
    }
}

fn upgrade(mut site: Site<'_>) {
    let _producer = site.producer(0, "resolver");
    let consumers =
        [(0, "web-1"), (0, "web-2"), (1, "web-3")].map(|(node, name)| site.consumer(node, name));
    site.agents = [0, 1].map(|node| released(&site, node)).into();
    let mut idle = connect_from_one_port(&consumers);
    let (ports, traffic) = (ports_seen(&mut idle), steady(&consumers[1..]));
    assert!(ports.iter().any(|port| ![4004, 4006].contains(port)), "no port was remapped");
    let strays = consumers[0].udp(0, (Family::V6.frontend().ip(), 22).into());
    let strays = lab::Background::spawn(move |is_running| {
        while is_running() {
            let _ = strays.send(b"stray");
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });

    for node in [0, 1] {
        site.agents.remove(0);
        site.agents.push(site.setup(node).start());
        let layouts = || {
            fs::read_dir(site.nodes[node].pin_dir())
                .unwrap()
                .filter(|it| it.as_ref().unwrap().file_name().to_string_lossy().starts_with("maps"))
                .count()
        };
        until_eq(layouts, 1);
        assert_eq!(ports_seen(&mut idle), ports);
    }
    traffic.into_iter().for_each(Traffic::assert_none_lost);
    drop(strays);
    site.assert_no_leaks();
}

fn nodes_of_the_release_and_of_this_build_carry_each_others_traffic(lab: &Lab) {
    for (source, old) in [Source::Pods, Source::Srv6].into_iter().cartesian_product([0, 1]) {
        let mut site = Site::new(lab, source);
        let (mut producer, web) = (site.producer(0, "resolver"), [site.consumer(1, "web")]);
        site.agents = vec![released(&site, old), site.setup(1 - old).start()];
        for family in Family::BOTH {
            dns::ask(&web[0].udp(0, family.frontend()), dns::LARGE, PATIENCE).unwrap();
        }
        producer.servers.clear();
        super::sizes::echo_over_tcp(&producer, &web, 1 << 20);
        // The digests in the acknowledgments agree too.
        lab::run(&mut site.command(&format!("wait {}", site.subject())));
        drop((producer, web, site));
        lab.reset();
    }
}

fn changing_max_routes_keeps_every_connection(lab: &Lab) {
    Site::each(lab, |site| {
        let _producer = site.producer(0, "resolver");
        let consumers = site.consumers();
        let mut idle = connect_from_one_port(&consumers);
        let (ports, traffic) = (ports_seen(&mut idle), steady(&consumers));
        for flag in ["--max-routes=100000", "--max-routes=100"] {
            site.start(&[flag]);
            assert_eq!(ports_seen(&mut idle), ports);
        }
        traffic.into_iter().for_each(Traffic::assert_none_lost);
        site.assert_no_leaks();
    });
}
