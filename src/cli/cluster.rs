//! Finds the cluster as kubectl does, where kube's own rules differ.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use http::Uri;
use itertools::Itertools;
use kube::client::ClientBuilder;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::util::MapRequestLayer;

use super::token_file;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config or the in-cluster account]
    #[arg(long, global = true, env = "SERVICEROUTE_KUBECONFIG", value_name = "PATH")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, env = "SERVICEROUTE_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

impl Cluster {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let config = self.config().await;
        let mut config =
            config.context("cannot find a cluster; set KUBECONFIG or pass --kubeconfig")?;
        // The client's own silent retries would hide a struggling server from logs and metrics.
        config.default_retry = false;
        // Otherwise it insists on the system's certificates, which the image lacks, to then ignore them.
        if config.accept_invalid_certs || config.cluster_url.scheme_str() == Some("http") {
            config.root_cert.get_or_insert_default();
        }
        config.connect_timeout = Some(Duration::from_secs(5));
        let Some(path) = config.auth_info.token_file.take() else { return Ok(config.try_into()?) };
        config.auth_info.token = None;
        let authorize = MapRequestLayer::new(token_file::authorizer(path.into())?);
        Ok(ClientBuilder::try_from(config)?.with_layer(&authorize).build())
    }

    /// A kubeconfig that cannot be read is an error, and never a reason to try another cluster.
    async fn config(&self) -> anyhow::Result<Config> {
        let mut merged = Kubeconfig::default();
        for file in self.files()? {
            let read = Kubeconfig::read_from(&file).and_then(|next| merged.merge(next));
            merged = read.with_context(|| file.display().to_string())?;
        }
        let Some(context) =
            self.context.clone().or(merged.current_context.clone()).filter(|name| !name.is_empty())
        else {
            return Config::incluster()
                .context("no kubeconfig has a current context, and this is not a pod");
        };

        let used = merged
            .contexts
            .iter()
            .find(|named| named.name == context)
            .and_then(|named| named.context.as_ref());
        let cluster = merged
            .clusters
            .iter_mut()
            .find(|named| used.is_some_and(|used| used.cluster == named.name));
        let mut named_proxy = None;
        if let Some(cluster) = cluster.and_then(|named| named.cluster.as_mut()) {
            cluster.server = cluster.server.as_deref().map(with_scheme);
            named_proxy = cluster.proxy_url.take().filter(|url| !url.is_empty());
        }
        let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
        let mut config = Config::from_custom_kubeconfig(merged, &options).await?;

        // NO_PROXY and the rest apply only to a proxy from the environment.
        let inherited =
            config.proxy_url.take().filter(|_| may_use_https_proxy(&config.cluster_url));
        let proxy = named_proxy.or(inherited.map(|url| url.to_string()));
        config.proxy_url =
            proxy.map(|url| with_scheme(&url).parse()).transpose().context("the proxy's URL")?;
        Ok(config)
    }

    /// Only a file that is asked for by the flag must exist.
    fn files(&self) -> anyhow::Result<Vec<PathBuf>> {
        let listed: Vec<_> =
            match (&self.kubeconfig, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
                (Some(file), _) => return Ok(vec![file.clone()]),
                (None, Some(list)) => env::split_paths(&list).collect(),
                (None, None) => {
                    env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect()
                }
            };
        Ok(listed.into_iter().filter(|file| !matches!(file.try_exists(), Ok(false))).collect())
    }
}

fn with_scheme(url: &str) -> String {
    if url.contains("://") { url.into() } else { format!("http://{url}") }
}

fn may_use_https_proxy(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback =
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    server.scheme_str() == Some("https") && !is_loopback
}

/// Spells `NO_PROXY` out for kube, which reads it itself and takes fewer forms than kubectl.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn spell_out_no_proxy() {
    let mut lists = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| env::var(name).ok());
    let Some(list) = lists.find(|list| !list.is_empty()) else { return };
    let forms = |entry: &str| match entry
        .parse::<SocketAddr>()
        .map_or(entry.parse(), |socket| Ok(socket.ip()))
    {
        Ok(address @ IpAddr::V4(_)) => vec![address.to_string()],
        Ok(address @ IpAddr::V6(_)) => vec![address.to_string(), format!("[{address}]")],
        Err(_) if entry.parse::<ipnet::IpNet>().is_ok() => vec![entry.into()],
        Err(_) if !entry.parse::<Uri>().is_ok_and(|uri| uri.host().is_some()) => Vec::new(),
        Err(_) if entry.starts_with(['.', '*']) || entry.contains('/') => vec![entry.into()],
        Err(_) => vec![entry.into(), format!(".{entry}")],
    };
    let list = list.to_lowercase();
    let entries = list.split(',').map(str::trim);
    let spelt = match entries.clone().contains("*") {
        true => "*".into(),
        false => entries.flat_map(forms).chain(["localhost".into()]).join(","),
    };
    // SAFETY: the caller has no other thread that could read the environment meanwhile.
    unsafe { env::set_var("NO_PROXY", spelt) };
}
