//! `serviceroute crds`

use itertools::Itertools;
use kube::CustomResourceExt;
use serde_json::json;

use super::Exit;
use super::output::print;
use crate::api::{Kind, ServiceRouteNode};

#[derive(clap::Args)]
pub struct Args {
    /// Print the four kinds that are only read, for a cluster whose platform does not install them
    #[arg(long)]
    platform: bool,
}

pub fn run(args: &Args) -> anyhow::Result<Exit> {
    let crds = Kind::all().filter(|kind| kind.is_owned() != args.platform).filter_map(Kind::crd);
    let crds = crds.chain((!args.platform).then(|| json!(ServiceRouteNode::crd())));
    let documents: Vec<String> = crds.map(|crd| serde_saphyr::to_string(&crd)).try_collect()?;
    print(&documents.join("---\n")).map(|()| Exit::Yes)
}
