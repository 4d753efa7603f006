//! Aligned, coloured text. Colour is dropped unless the output is a terminal.

use std::fmt::{Display, Write as _};
use std::io::{ErrorKind, Write as _};

use anstyle::{AnsiColor, Style};
use itertools::Itertools;

use crate::route::Target;
use crate::{Key, PlannedRoute, PodRoute};

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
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

pub struct Table(Vec<(Style, Vec<String>)>);

impl Table {
    /// Without headings, the table has no heading row.
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![(HEADING, headings.iter().map(|&heading| heading.into()).collect())])
    }

    pub fn row<const N: usize>(&mut self, style: Style, cells: [&dyn Display; N]) {
        self.row_of(style, cells);
    }

    pub fn row_of(&mut self, style: Style, cells: impl IntoIterator<Item = impl Display>) {
        self.0.push((style, cells.into_iter().map(|cell| as_text(&cell.to_string())).collect()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    fn render(&self) -> String {
        let width = |column| {
            self.0
                .iter()
                .filter_map(|(_, row)| row.get(column))
                .map(|cell: &String| cell.chars().count())
                .max()
        };
        let widths: Vec<usize> = (0..).map_while(width).collect();
        let mut text = String::new();
        for (style, row) in self.0.iter().filter(|(_, row)| !row.is_empty()) {
            // `format!` pads to no more than 65,535.
            let pad = |(cell, width): (&String, &usize)| {
                cell.clone() + &" ".repeat(width - cell.chars().count())
            };
            let line = row.iter().zip(&widths).map(pad).join("   ");
            let _ = writeln!(text, "{style}{}{style:#}", line.trim_end());
        }
        text
    }
}

/// Prints the tables that have rows, or `otherwise` if none has.
pub fn print_tables(tables: &[Table], otherwise: &str) -> anyhow::Result<()> {
    let text = tables.iter().filter(|table| !table.is_empty()).map(Table::render).join("\n");
    print(&if text.is_empty() { format!("{otherwise}\n") } else { text })
}

pub const ROUTE_COLUMNS: [&str; 7] =
    ["POLICY", "NODE", "KIND", "CONSUMER", "DIALS", "SERVICE", "PRODUCERS"];

pub fn route_cells(policy: &Key, it: &PlannedRoute) -> [String; ROUTE_COLUMNS.len()] {
    let cells: [&dyn Display; _] =
        [policy, &it.node, &it.kind, &it.consumer, &dials(it), &it.service, &producers(it)];
    cells.map(ToString::to_string)
}

pub fn dials(route: &PlannedRoute) -> String {
    Target { address: route.frontend, protocol: route.protocol, port: route.port }.to_string()
}

pub const POD_ROUTE_COLUMNS: [&str; 6] = ["ROUTE", "NODE", "POD", "DIALS", "SERVICE", "PRODUCERS"];

pub fn pod_route_cells(route: &str, it: &PodRoute) -> [String; POD_ROUTE_COLUMNS.len()] {
    let cells: [&dyn Display; _] = [
        &route,
        &it.node,
        &it.consumer,
        &it.target(),
        &it.service,
        &spread(it.producers, it.local_producers),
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
    let describe = |it: &crate::PlannedProducer| {
        format!("{}{}", it.attachment, if it.draining { " (draining)" } else { "" })
    };
    route.producers.iter().map(describe).join(", ")
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}
