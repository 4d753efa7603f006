//! Stops what unknown workloads send to the routes' addresses, with or without an agent.
//!
//! A pod that starts unseen has no program on its veth, so the node would forward its packets. This
//! is one nftables table, which sees a packet after kube-proxy has translated it:
//!
//! ```text
//! chain forward {
//!     meta mark & VOUCHED_MARK != 0   clear that bit, accept
//!     daddr in the set of its family, iifkind veth or bridge   drop
//! }
//! ```

use std::io;
use std::net::IpAddr;

use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute, Expressions,
    Hook, HookNumber, Immediate, InetHookNumber, ListAttribute, Lookup, Meta, MetaKey,
    NfTablesMessage as Command, Operator, Payload, Register, RuleAttribute, RuleMessage,
    SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetMessage,
    TableAttribute, TableMessage, Verdict, VerdictAttribute,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::libc;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use tracing::warn;

use super::layout::VOUCHED_MARK;
use super::netlink::Netlink;

const TABLE: &str = "serviceroute";
const CHAIN: &str = "forward";
/// Ahead of the rules that accept or offload a flow.
const PRIORITY: i32 = -200;
/// An attribute's length has 16 bits.
const ADDRESSES_PER_MESSAGE: usize = 1024;

struct Family {
    set: &'static str,
    protocol: u8,
    /// What `nft list` prints the set's keys as.
    key_type: u32,
    /// Of the destination address in the header.
    offset: u32,
    length: u32,
}

const FAMILIES: [Family; 2] = [
    Family { set: "ipv4", protocol: libc::NFPROTO_IPV4 as u8, key_type: 7, offset: 16, length: 4 },
    Family { set: "ipv6", protocol: libc::NFPROTO_IPV6 as u8, key_type: 8, offset: 24, length: 16 },
];

#[derive(Default)]
pub struct Fence {
    /// Kept open, since closing it waits for the kernel to free the old rules.
    netlink: Option<Netlink>,
    addresses: Vec<IpAddr>,
    is_written: bool,
    pub failure: Option<String>,
}

impl Fence {
    pub fn set(&mut self, addresses: Vec<IpAddr>) {
        self.is_written &= self.addresses == addresses;
        self.addresses = addresses;
    }

    /// Writes the table if it has changed, or if someone has flushed it.
    pub fn keep_up(&mut self) {
        let failure = self
            .write()
            .err()
            .filter(|_| !self.addresses.is_empty())
            .map(|error| error.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.failure) {
            warn!(
                cause,
                "cannot write the nftables table, so a pod that starts unseen is not stopped"
            );
        }
        self.is_written = failure.is_none();
        self.failure = failure;
    }

    fn write(&mut self) -> io::Result<()> {
        if self.is_written && self.addresses.is_empty() {
            return Ok(());
        }
        let netlink = match &self.netlink {
            Some(netlink) => netlink,
            None => self.netlink.insert(Netlink::of(NETLINK_NETFILTER)?),
        };
        if self.is_written && has_its_rules(netlink) {
            return Ok(());
        }
        let mut commands = Vec::new();
        if netlink.ask(message(Command::GetTable(table())), 0).is_ok() {
            commands.push(Command::DeleteTable(table()));
        }
        if !self.addresses.is_empty() {
            commands.extend(definition(&self.addresses));
        }
        commit(netlink, commands)
    }

    pub fn remove() -> io::Result<()> {
        match Self::default().write() {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(()),
            result => result,
        }
    }
}

fn has_its_rules(netlink: &Netlink) -> bool {
    const RULES: u32 = 5;
    let attributes = vec![ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(CHAIN.into())];
    let answers = netlink.ask(message(Command::GetChain(ChainMessage { attributes })), 0);
    answers.into_iter().flatten().any(|answer| {
        matches!(answer.inner, NetfilterMessageInner::NfTables(Command::NewChain(chain)) if chain.attributes.contains(&ChainAttribute::Use(RULES)))
    })
}

/// A packet meets the table as it was before all of them, or after.
fn commit(netlink: &Netlink, commands: Vec<Command>) -> io::Result<()> {
    let Some(last) = commands.len().checked_sub(1) else { return Ok(()) };
    let header =
        NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
    let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
        .map(|control| (NetfilterMessage::new(header.clone(), control), 0));
    let commands = commands.into_iter().enumerate().map(|(place, command)| {
        let flags = if matches!(command, Command::DeleteTable(_)) {
            0
        } else {
            NLM_F_CREATE | NLM_F_APPEND
        };
        (message(command), if place == last { flags | NLM_F_ACK } else { flags })
    });
    netlink.ask_together([begin].into_iter().chain(commands).chain([end])).map(drop)
}

fn message(command: Command) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), command)
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

fn definition(addresses: &[IpAddr]) -> Vec<Command> {
    let hook = vec![
        Hook::Number(HookNumber::Inet(InetHookNumber::Forward)),
        Hook::Priority(PRIORITY as u32),
    ];
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(CHAIN.into()),
        ChainAttribute::Type("filter".into()),
        ChainAttribute::Hook(hook),
    ];
    let let_through = vec![
        load(MetaKey::Mark),
        mask(VOUCHED_MARK),
        equals(&VOUCHED_MARK.to_ne_bytes()),
        load(MetaKey::Mark),
        mask(!VOUCHED_MARK),
        Expressions::Meta(vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(Register::Reg1)]),
        verdict(libc::NF_ACCEPT),
    ];
    let mut commands = vec![
        Command::NewTable(table()),
        Command::NewChain(ChainMessage { attributes }),
        rule(let_through),
    ];
    for family in &FAMILIES {
        commands.extend(family.set_of(addresses));
        commands.extend([&b"veth\0"[..], b"bridge\0"].map(|kind| rule(family.drop_from(kind))));
    }
    commands
}

impl Family {
    fn set_of(&self, addresses: &[IpAddr]) -> Vec<Command> {
        let attributes = vec![
            SetAttribute::Table(TABLE.into()),
            SetAttribute::Name(self.set.into()),
            SetAttribute::KeyType(self.key_type),
            SetAttribute::KeyLen(self.length),
            SetAttribute::Id(self.key_type),
        ];
        let keys = addresses.iter().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let elements: Vec<_> = keys
            .filter(|key| key.len() == self.length as usize)
            .map(|key| {
                ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(key))])
            })
            .collect();
        let additions = elements.chunks(ADDRESSES_PER_MESSAGE).map(|elements| {
            let attributes = vec![
                SetElementList::Table(TABLE.into()),
                SetElementList::Set(self.set.into()),
                SetElementList::Elements(elements.into()),
            ];
            Command::NewSetElement(SetElementMessage { attributes })
        });
        [Command::NewSet(SetMessage { attributes })].into_iter().chain(additions).collect()
    }

    fn drop_from(&self, link_kind: &[u8]) -> Vec<Expressions> {
        vec![
            load(MetaKey::Nfproto),
            equals(&[self.protocol]),
            Expressions::Payload(vec![
                Payload::DestinationRegister(Register::Reg1),
                Payload::Base(libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
                Payload::Offset(self.offset),
                Payload::Len(self.length),
            ]),
            Expressions::Lookup(vec![
                Lookup::Set(self.set.into()),
                Lookup::SourceRegister(Register::Reg1),
            ]),
            load(MetaKey::Iifkind),
            equals(link_kind),
            verdict(libc::NF_DROP),
        ]
    }
}

fn rule(expressions: Vec<Expressions>) -> Command {
    let attributes = vec![
        RuleAttribute::Table(TABLE.into()),
        RuleAttribute::Chain(CHAIN.into()),
        RuleAttribute::Expressions(
            expressions.into_iter().map(ListAttribute::<ExpressionAttribute>::from).collect(),
        ),
    ];
    Command::NewRule(RuleMessage { attributes })
}

fn load(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn mask(bits: u32) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(4),
        Bitwise::Mask(DataAttribute::Value(bits.to_ne_bytes().into())),
        Bitwise::Xor(DataAttribute::Value(vec![0; 4])),
    ])
}

fn equals(value: &[u8]) -> Expressions {
    let value = DataAttribute::Value(value.into());
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(Operator::Equal),
        Cmp::Data(value),
    ])
}

fn verdict(code: i32) -> Expressions {
    let verdict = DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(code as u32))]);
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(verdict),
    ])
}
