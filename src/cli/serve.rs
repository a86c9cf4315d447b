//! `trivium serve`.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use trivium_broker::exchange::ExchangeType;

use super::config::{Layered, Options};
use super::log;
use crate::{Config, Server};

/// A thread of the runtime takes every third task from the global queue, into which its own queue overflows
/// beyond 256 ready tasks. By default newly woken tasks mostly run before those, and some of a thousand
/// active connections wait six times as long as the average.
const GLOBAL_QUEUE_INTERVAL: u32 = 3;

/// A thread looks for new input after this many tasks, or when it has none left. That is about half
/// the capacity of its own queue.
const EVENT_INTERVAL: u32 = 127;

pub type Args = Layered<Options>;

pub fn run(args: Args, plugins: Vec<Arc<dyn ExchangeType>>) -> Result<()> {
    let variables = Vec::from_iter(std::env::vars_os());
    let options = args.resolve(&variables)?;
    log::init(options.log_level, options.log_format);
    for warning in args.find_unknown_variables(&variables) {
        tracing::warn!("{warning}");
    }
    let mut config = options.build_config()?;
    config.settings.exchange_types.extend(plugins);
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
    let runtime = Builder::new_multi_thread()
        .global_queue_interval(GLOBAL_QUEUE_INTERVAL)
        .event_interval(EVENT_INTERVAL)
        .enable_all()
        .build()?;
    runtime.spawn(
        options.access.get_key_sources().watch_files(config.settings.access.tokens.keys.clone()),
    );
    runtime.block_on(serve(config))
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let stop_requested = CancellationToken::new();
    let request_stop = stop_requested.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        drop(request_stop);
    });
    let server = Server::start_interruptibly(config, &stop_requested).await?;
    log::attach_log_exchange(server.broker());
    if !stop_requested.is_cancelled() {
        // A closed standard output must not stop the server.
        let _ = print_addresses(&server);
    }
    loop {
        tokio::select! {
            _ = hangup.recv() => server.reload_tls(),
            () = stop_requested.cancelled() => break,
            () = server.failed() => break,
        }
    }
    server.stop().await
}

fn print_addresses(server: &Server) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for (listener, address) in server.addresses() {
        writeln!(out, "{listener:<15}{address}")?;
    }
    if let Some(address) = server.cluster_address() {
        writeln!(out, "{:<15}{address}", "cluster")?;
    }
    writeln!(out, "{:<15}{}", "data", server.data_dir().display())?;
    writeln!(out, "Trivium is ready")
}
