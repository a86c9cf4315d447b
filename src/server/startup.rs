//! Opens the broker from a data directory and a definitions file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use tokio::task::spawn_blocking;
use trivium_broker::Broker;
use trivium_broker::store::disk::LocalDisk;
use trivium_common::text_file;
use trivium_http::{DEFINITIONS_BYTES_MAX, DefinitionsFile};

use super::Config;
use super::cluster::ClusterNode;
use trivium_cluster::get_stored_name;

/// A parsed definitions file that has not been imported yet.
pub struct PendingDefinitions {
    file: PathBuf,
    contents: DefinitionsFile,
}

/// Opens the broker, as a cluster node if `cluster_node` is given.
pub async fn open_broker(
    disk: Arc<LocalDisk>,
    config: &Config,
    cluster_node: Option<&mut ClusterNode>,
) -> Result<(Broker, Option<PendingDefinitions>)> {
    let definitions = config.definitions.clone().map(PendingDefinitions::read).transpose()?;
    let mut settings = config.settings.clone();
    // A file with users defines all of them, so a new data directory then gets no `guest`.
    settings.access.creates_guest &=
        !definitions.as_ref().is_some_and(|definitions| definitions.contents.has_users());
    let open = {
        let (disk, settings) = (disk.clone(), settings.clone());
        move || Broker::open(disk, settings)
    };
    let broker = spawn_blocking(open).await??;
    match (broker.is_clustered(), cluster_node) {
        (true, None) => {
            bail!("the data directory belongs to a cluster node, so it needs --cluster")
        }
        (false, Some(cluster_node)) => {
            cluster_node.plan_enrollment(broker, config).await?;
            let open = move || Broker::open_as_new_node(disk, settings, fastrand::u64(..));
            Ok((spawn_blocking(open).await??.broker().clone(), definitions))
        }
        (true, Some(cluster_node))
            if config.cluster.as_ref().is_some_and(|cluster| cluster.keeps_stored_name)
                && let Some(name) = broker.as_replica().as_ref().and_then(get_stored_name)
                && name != settings.node_name =>
        {
            // The settings of an open broker cannot change.
            (cluster_node.node_info.name, settings.node_name) = (name.clone(), name);
            let reopen = move || {
                broker.close()?;
                anyhow::Ok(Broker::open(disk, settings)?)
            };
            Ok((spawn_blocking(reopen).await??, definitions))
        }
        _ => Ok((broker, definitions)),
    }
}

impl PendingDefinitions {
    fn read(file: PathBuf) -> Result<Self> {
        let text = text_file::read(&file, ByteSize::b(DEFINITIONS_BYTES_MAX as u64))?;
        let contents =
            DefinitionsFile::parse(text.as_bytes()).with_context(|| format_import_error(&file))?;
        Ok(Self { file, contents })
    }

    pub async fn import(self, broker: Broker) -> Result<()> {
        let Self { file, contents } = self;
        spawn_blocking(move || {
            contents.import_changes(&broker).with_context(|| format_import_error(&file))
        })
        .await?
    }
}

fn format_import_error(file: &Path) -> String {
    format!("cannot import {}", file.display())
}
