//! Aligned, coloured text. Colour is dropped unless the output is a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use itertools::Itertools;

use crate::model::{Key, Target};
use crate::sources::attachments::plan::PlannedRoute;
use crate::sources::pods::plan::PodRoute;

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

pub fn print(text: &str) -> anyhow::Result<()> {
    stream(|output| output.write_all(text.as_bytes()))
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    stream(|output| {
        serde_json::to_writer_pretty(&mut *output, value)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(output))
    })
}

/// A reader that has seen enough, such as `head`, is no error.
fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut output = BufWriter::with_capacity(1 << 16, anstream::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Keeps users' text from acting on the terminal.
pub fn as_text(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

/// The first few of a list, and then how many more there are.
pub fn cut_short(items: Vec<String>) -> impl Iterator<Item = String> {
    const SHOWN: usize = 20;
    let more = (items.len() > SHOWN).then(|| format!("and {} more", items.len() - SHOWN));
    items.into_iter().take(SHOWN).chain(more)
}

/// A row's cells are joined by tabs, which `as_text` leaves in none of them.
pub struct Table(Vec<(Style, Box<str>)>);

impl Table {
    /// Without headings, the table has no heading row.
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![(HEADING, headings.join("\t").into())])
    }

    pub fn row<const N: usize>(&mut self, style: Style, cells: [&dyn Display; N]) {
        self.row_of(style, cells);
    }

    pub fn row_of(&mut self, style: Style, cells: impl IntoIterator<Item = impl Display>) {
        self.0.push((
            style,
            cells.into_iter().map(|cell| as_text(&cell.to_string())).join("\t").into(),
        ));
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        /// A longer cell overflows its column, rather than make every row as long.
        const WIDEST: usize = 200;
        let rows = || self.0.iter().filter(|(_, row)| !row.is_empty());
        let width = |column| {
            let cells = rows().filter_map(|(_, row)| row.split('\t').nth(column));
            cells.map(|cell| cell.chars().count().min(WIDEST)).max()
        };
        let widths: Vec<usize> = (0..).map_while(width).collect();
        rows().try_for_each(|(style, row)| {
            let line = row
                .split('\t')
                .zip(&widths)
                .map(|(cell, width)| format!("{cell:width$}"))
                .join("   ");
            writeln!(output, "{style}{}{style:#}", line.trim_end())
        })
    }
}

/// Prints the tables that have rows, or `otherwise` if none has.
pub fn print_tables(tables: &[Table], otherwise: &str) -> anyhow::Result<()> {
    let mut tables = tables.iter().filter(|table| !table.is_empty());
    stream(|output| {
        let Some(first) = tables.next() else { return writeln!(output, "{otherwise}") };
        first.write(output)?;
        tables.try_for_each(|table| writeln!(output).and_then(|()| table.write(output)))
    })
}

pub const ROUTE_COLUMNS: [&str; 7] =
    ["POLICY", "NODE", "KIND", "CONSUMER", "DIALS", "SERVICE", "PRODUCERS"];

pub fn route_cells(policy: &Key, route: &PlannedRoute) -> [String; ROUTE_COLUMNS.len()] {
    let cells: [&dyn Display; _] = [
        policy,
        &route.node,
        &route.kind,
        &route.consumer,
        &dials(route),
        &route.service,
        &producers(route),
    ];
    cells.map(ToString::to_string)
}

pub fn dials(route: &PlannedRoute) -> String {
    Target::new(route.frontend, route.protocol, route.port).to_string()
}

pub const POD_ROUTE_COLUMNS: [&str; 6] = ["ROUTE", "NODE", "POD", "DIALS", "SERVICE", "PRODUCERS"];

pub fn pod_route_cells(route: &str, pod_route: &PodRoute) -> [String; POD_ROUTE_COLUMNS.len()] {
    let cells: [&dyn Display; _] = [
        &route,
        &pod_route.node,
        &pod_route.consumer,
        &pod_route.target(),
        &pod_route.destination(),
        &spread(pod_route.producers, pod_route.local_producers),
    ];
    cells.map(ToString::to_string)
}

pub fn spread(producers: usize, local: usize) -> String {
    match (local, producers - local.min(producers)) {
        (_, 0) => format!("{local} local"),
        (0, remote) => format!("{remote} remote"),
        (_, remote) => format!("{local} local, {remote} remote"),
    }
}

pub fn producers(route: &PlannedRoute) -> String {
    let describe = |producer: &crate::sources::attachments::plan::PlannedProducer| {
        format!("{}{}", producer.attachment, if producer.draining { " (draining)" } else { "" })
    };
    route.producers.iter().map(describe).join(", ")
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}
