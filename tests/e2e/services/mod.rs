//! A route is at least as right as the Service behind it.

mod connections;
mod datagrams;
mod differential;
mod nodes;
mod steering;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use lab::{Family, Lab, PATIENCE};

use crate::site::{Member, Site, Source, dialling};

pub fn scenarios() -> Vec<libtest_mimic::Trial> {
    let files = [
        differential::scenarios,
        connections::scenarios,
        datagrams::scenarios,
        nodes::scenarios,
        steering::scenarios,
    ];
    files.into_iter().flat_map(|scenarios| scenarios()).collect()
}

/// Both ends, neither of which sends unless it is told to.
pub struct Connection {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Connection {
    /// From each consumer in each family. The producer's resolvers stop.
    fn open_all(producer: &mut Member, consumers: &[Member]) -> Vec<Self> {
        producer.servers.clear();
        let listeners = Family::BOTH.map(|family| producer.listen(producer.backend(family)));
        let open =
            |(web, family): (&Member, Family)| Self::open(web, family, &listeners[family as usize]);
        let connections = dialling(consumers).map(open).collect();
        producer.netns.enter(|| listeners.map(lab::close));
        connections
    }

    pub fn open(web: &lab::Workload, family: Family, listener: &std::net::TcpListener) -> Self {
        // Well short of the sweeper's own half a minute.
        let client = web.connect(family.frontend(), PATIENCE / 4).unwrap();
        let server = listener.accept().unwrap().0;
        server.set_read_timeout(Some(PATIENCE / 4)).unwrap();
        let connection = Self { client, server };
        connection.assert_open();
        connection
    }

    /// The server speaks first.
    #[track_caller]
    pub fn assert_open(&self) {
        for (mut from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            from.write_all(b"!").and_then(|()| to.read_exact(&mut [0])).unwrap();
        }
    }
}

#[track_caller]
pub fn assert_reset(mut reader: &TcpStream) {
    assert_eq!(
        reader.read(&mut [0]).map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );
}

fn pod_site(lab: &Lab) -> Site<'_> {
    let mut site = Site::new(lab, Source::Pods);
    site.start(&[]);
    site
}

/// Waits until every agent has applied what `change` writes to one object of this kind.
fn apply_fully(site: &Site<'_>, kind: &str, change: impl FnOnce()) {
    apply_on(&site.agents, kind, change);
}

fn apply_on(agents: &[lab::Agent], kind: &str, change: impl FnOnce()) {
    let events = |agent: &lab::Agent| {
        agent.metric(&format!(r#"serviceroute_events_total{{kind="{kind}"}}"#))
    };
    let before: Vec<_> = agents.iter().map(events).collect();
    change();
    for (agent, before) in agents.iter().zip(before) {
        lab::until(|| events(agent), |&count| count > before);
        lab::until_eq(|| agent.metric("workqueue_depth"), 0.0);
    }
}
