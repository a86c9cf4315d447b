//! Reloads files that change while the broker runs.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

/// How often the files are read. Comparing their contents detects every way of replacing them, such
/// as Kubernetes's swap of a parent symlink, which a file watch would miss.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Calls `load` whenever `read` returns changed contents or `reload_requested` is notified. A
/// failure of either is logged once, with `description`, and the old contents stay in use. Runs
/// until it is dropped.
pub async fn watch_files<T: PartialEq + Send + 'static>(
    description: &str,
    loaded: T,
    reload_requested: &Notify,
    read: impl Fn() -> Result<T> + Clone + Send + 'static,
    load: impl Fn(&T) -> Result<()>,
) {
    let mut last_contents = Ok(loaded);
    loop {
        let is_requested =
            tokio::time::timeout(POLL_INTERVAL, reload_requested.notified()).await.is_ok();
        let Ok(contents) = spawn_blocking(read.clone()).await else { return };
        let contents = contents.map_err(|error| format!("{error:#}"));
        if is_requested || contents != last_contents {
            last_contents = contents;
            if let Err(error) =
                last_contents.as_ref().map_err(|error| anyhow!("{error}")).and_then(&load)
            {
                tracing::warn!("keeping the old {description}: {error:#}");
            }
        }
    }
}
