//! `serviceroute gate`

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Exit;
use super::output::print;
use crate::model::gate;

const ROUND: Duration = Duration::from_millis(50);
const FIRST_REMARK: Duration = Duration::from_secs(1);
const NEXT_REMARK: Duration = Duration::from_secs(30);

pub async fn run() -> anyhow::Result<Exit> {
    let mut question = [0; 16];
    getrandom::fill(&mut question)
        .map_err(|error| anyhow::anyhow!("cannot draw a question: {error}"))?;
    let mut next_remark = Instant::now() + FIRST_REMARK;
    loop {
        let end = Instant::now() + ROUND;
        let mut asking: Vec<_> = [gate::IPV4.into(), gate::IPV6.into()]
            .map(|address| timeout_at(end, ask(address, &question)).boxed())
            .into();
        let mut failures = Vec::new();
        while !asking.is_empty() {
            let answer;
            (answer, _, asking) = select_all(asking).await;
            match answer {
                Ok(Ok(())) => return print("This pod is confined.\n").map(|()| Exit::Yes),
                Ok(Err(error)) => failures.push(error),
                Err(_) => {}
            }
        }
        if Instant::now() >= next_remark {
            next_remark = Instant::now() + NEXT_REMARK;
            match &failures[..] {
                [error, _] => anstream::eprintln!(
                    "Waiting: this pod cannot ask its node whether it is confined: {error}"
                ),
                _ => anstream::eprintln!(
                    "Waiting: the node has not confined this pod. Is an agent running there, and does the namespace have the label serviceroute.dev/confined=true? `serviceroute status` says more."
                ),
            }
        }
        sleep_until(end).await;
    }
}

/// The dataplane echoes the question, if the pod is confined and has its routes.
async fn ask(address: IpAddr, question: &[u8]) -> io::Result<()> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    // If nothing confines the pod, not even this may get past its node.
    match address {
        IpAddr::V4(_) => socket.set_ttl(1),
        IpAddr::V6(_) => SockRef::from(&socket).set_unicast_hops_v6(1),
    }?;
    let (asked, mut answer) = (SocketAddr::new(address, gate::PORT), [0; 64]);
    socket.send_to(question, asked).await?;
    loop {
        let (length, sender) = socket.recv_from(&mut answer).await?;
        if (sender, &answer[..length]) == (asked, question) {
            return Ok(());
        }
    }
}
