//! A TCP connect to a producer that the node has no route to, and whose address others may share.
//!
//! The socket is bound to the producer's interface. IPv4 then takes the address to be on that link.
//! IPv6 insists on a route, so each gets one in a side table that only probes' packets can reach.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;
use std::time::Duration;

use futures::TryStreamExt;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags};
use rtnetlink::packet_route::route::RouteAttribute;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::{Probe, ProbeError};

/// The side table's number and the probes' mark. It avoids the bits that kube-proxy and the common
/// CNIs test.
const TABLE: u32 = 0x3053;
/// Ahead of the rule that sends a VRF's traffic to its own table.
const RULE_PRIORITY: u32 = 99;
/// How long a route outlasts its last probe. On a bridge it would not go with the producer's interface.
const ROUTE_GRACE: Duration = Duration::from_mins(5);

pub async fn connect(probe: &Probe, interface: u32, address: IpAddr) -> Result<(), ProbeError> {
    let socket = prepare(probe, interface, address)
        .await
        .map_err(|error| ProbeError::Unavailable(format!("{error:#}")))?;
    match timeout(probe.timeout, socket.connect(SocketAddr::new(address, probe.port.get()))).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            Err(ProbeError::Unavailable("the node has no address to probe from".into()))
        }
        Ok(Err(error)) => Err(ProbeError::Failed(error.to_string())),
        Err(_) => Err(ProbeError::Failed(format!("no answer within {:?}", probe.timeout))),
    }
}

async fn prepare(probe: &Probe, interface: u32, address: IpAddr) -> anyhow::Result<TcpSocket> {
    let socket = Socket::new(Domain::for_address((address, 0).into()), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.bind_device_by_index_v4(NonZeroU32::new(interface))?;
    if let IpAddr::V6(address) = address {
        socket.set_mark(TABLE)?;
        let netlink = open_netlink()?;
        add_route(&netlink, interface, address, probe.timeout + ROUTE_GRACE).await?;
        // The producer can answer a link-local address whatever its own routes are.
        if let Some(source) = link_local_address(&netlink, interface).await? {
            socket.bind(&SocketAddrV6::new(source, 0, 0, interface).into())?;
        }
    }
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// The connection ends when the handle is dropped.
fn open_netlink() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn add_route(
    netlink: &Handle,
    interface: u32,
    address: Ipv6Addr,
    lifetime: Duration,
) -> Result<(), rtnetlink::Error> {
    let rule = netlink.rule().add().v6().fw_mark(TABLE).table_id(TABLE).priority(RULE_PRIORITY);
    match rule.action(RuleAction::ToTable).execute().await {
        Err(rtnetlink::Error::NetlinkError(error))
            if error.to_io().kind() == io::ErrorKind::AlreadyExists => {}
        result => result?,
    }
    // Its own metric lets each interface have a route to an address that several producers share.
    let route = RouteMessageBuilder::<Ipv6Addr>::new().destination_prefix(address, 128);
    let mut route = route.output_interface(interface).priority(interface).table_id(TABLE).build();
    route.attributes.push(RouteAttribute::Expires(lifetime.as_secs() as u32));
    netlink.route().add(route).replace().execute().await
}

async fn link_local_address(
    netlink: &Handle,
    interface: u32,
) -> Result<Option<Ipv6Addr>, rtnetlink::Error> {
    let addresses: Vec<_> =
        netlink.address().get().set_link_index_filter(interface).execute().try_collect().await?;
    let usable = addresses
        .into_iter()
        .filter(|message| !message.header.flags.contains(AddressHeaderFlags::Tentative));
    Ok(usable.flat_map(|message| message.attributes).find_map(|attribute| match attribute {
        AddressAttribute::Address(IpAddr::V6(address)) if address.is_unicast_link_local() => {
            Some(address)
        }
        _ => None,
    }))
}

/// Removes the rule and the side table.
pub async fn remove_routes() -> anyhow::Result<()> {
    let netlink = open_netlink()?;
    // A node without IPv6 cannot list either, and has neither.
    let rules: Vec<_> =
        netlink.rule().get(IpVersion::V6).execute().try_collect().await.unwrap_or_default();
    for rule in
        rules.into_iter().filter(|rule| rule.attributes.contains(&RuleAttribute::Table(TABLE)))
    {
        netlink.rule().del(rule).execute().await?;
    }
    let routes = netlink.route().get(RouteMessageBuilder::<Ipv6Addr>::new().build()).execute();
    let routes: Vec<_> = routes.try_collect().await.unwrap_or_default();
    for route in
        routes.into_iter().filter(|route| route.attributes.contains(&RouteAttribute::Table(TABLE)))
    {
        netlink.route().del(route).execute().await?;
    }
    Ok(())
}
