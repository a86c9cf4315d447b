//! The settings of a cluster node.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};

use crate::{ClusterConfig, Secret};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The name of this node [default: its stored name, or trivium@ and the host name]
    #[arg(long, value_name = "NAME", value_parser = parse_node_name)]
    pub node_name: Option<String>,
    /// Run as a cluster node, which its peers reach at this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_host_and_port)]
    cluster: Option<String>,
    /// The IP:PORT on which to listen for peers [default: the cluster address]
    #[arg(long, value_name = "ADDR")]
    cluster_bind: Option<SocketAddr>,
    /// The secret shared by all cluster nodes, of 16 characters or more
    #[arg(long, value_name = "SECRET")]
    cluster_secret: Option<Secret>,
    /// The cluster addresses of any nodes, through which a new node joins
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = parse_host_and_port)]
    join: Vec<String>,
    /// If the data directory belongs to no cluster, create one without waiting for a second node
    #[arg(long)]
    bootstrap: bool,
    /// Serve client connections, but store no replicas
    #[arg(long)]
    gateway: bool,
}

impl Options {
    pub fn build_config(&self) -> Result<Option<ClusterConfig>> {
        let Some(address) = &self.cluster else {
            ensure!(self.join.is_empty() && !self.gateway, "join and gateway need cluster");
            ensure!(!self.bootstrap, "bootstrap needs cluster");
            ensure!(self.cluster_bind.is_none(), "cluster-bind needs cluster");
            return Ok(None);
        };
        let Some(secret) = self.cluster_secret.clone() else {
            bail!("cluster needs a secret: set TRIVIUM_CLUSTER_SECRET to the same on each node");
        };
        Ok(Some(ClusterConfig {
            bind: self.cluster_bind,
            join: (!self.join.is_empty()).then(|| self.join.join(",")),
            bootstrap: self.bootstrap,
            is_gateway: self.gateway,
            keeps_stored_name: self.node_name.is_none(),
            ..ClusterConfig::new(address, secret)
        }))
    }
}

fn parse_node_name(text: &str) -> Result<String> {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "@.-_".contains(character);
    let is_valid = (1..=255).contains(&text.len()) && text.chars().all(is_allowed);
    ensure!(is_valid, "a node's name is up to 255 letters, digits and the signs @ . - _");
    Ok(text.into())
}

fn parse_host_and_port(text: &str) -> Result<String> {
    let parts = text
        .rsplit_once(':')
        .filter(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    ensure!(parts.is_some(), "expected HOST:PORT, such as 10.0.0.1:25672");
    Ok(text.into())
}
