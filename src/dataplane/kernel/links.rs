//! The node's links as a stream of events.

use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use nix::net::if_::if_nameindex;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::{MulticastGroup, new_multicast_connection};
use tracing::warn;

use super::netlink::{Netlink, link};
use crate::dataplane::{Link, LinkEvent};

/// Starts with a list, and lists again whenever events may have been lost.
pub async fn watch_links(has_fabric: bool, mut deliver: impl FnMut(LinkEvent)) {
    loop {
        if let Err(error) = follow(has_fabric, &mut deliver).await {
            warn!(%error, "lost track of the interfaces; listing them again");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn follow(has_fabric: bool, deliver: &mut impl FnMut(LinkEvent)) -> anyhow::Result<()> {
    let groups = [MulticastGroup::Link, MulticastGroup::Ipv6Route];
    let groups = if has_fabric { &groups[..] } else { &groups[..1] };
    let (connection, _handle, mut messages) = new_multicast_connection(groups)?;
    let events = async {
        deliver(LinkEvent::Listed(list()?));
        while let Some((message, _)) = messages.next().await {
            // A bridge reports its ports under its own family, and their leaving it as a deletion.
            let is_device =
                |message: &LinkMessage| message.header.interface_family == AddressFamily::Unspec;
            match message.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewLink(new))
                    if is_device(&new) =>
                {
                    deliver(LinkEvent::Changed(link(&new)));
                }
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelLink(old))
                    if is_device(&old) =>
                {
                    deliver(LinkEvent::Gone(old.header.index));
                }
                NetlinkPayload::InnerMessage(
                    RouteNetlinkMessage::NewRoute(_) | RouteNetlinkMessage::DelRoute(_),
                ) => deliver(LinkEvent::Rerouted),
                NetlinkPayload::Overrun(_) => bail!("events came faster than they were read"),
                _ => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        result = events => result,
        () = connection => bail!("the netlink socket closed"),
    }
}

/// Asks for one link at a time. The library would hold a whole dump parsed, at over 10 KB a link. The
/// socket is not the events' one, where a burst could crowd out an answer.
fn list() -> anyhow::Result<Vec<Link>> {
    let (netlink, mut links) = (Netlink::open()?, Vec::new());
    for interface in &if_nameindex()? {
        links.extend(netlink.link(interface.index(), None)?.as_ref().map(link));
    }
    Ok(links)
}
