//! The broker's log, on standard error. Each event is one line, even if client-supplied names
//! contain line breaks.

use std::fmt::{self, Write};
use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;
use trivium_broker::{Broker, LogExchange};

static EXCHANGE: OnceLock<LogExchange> = OnceLock::new();

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn init(level: LevelFilter, format: Format) {
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let log = log.log_internal_errors(false);
    let log = match format {
        Format::Text => {
            let fields = debug_fn(write_field).delimited(" ");
            log.with_ansi(io::stderr().is_terminal()).fmt_fields(fields).boxed()
        }
        Format::Json => log.json().flatten_event(true).boxed(),
    };
    // `openraft` logs every vote and retry. The cluster crate logs their outcomes.
    let raft_level = if level >= Level::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    tracing_subscriber::registry()
        .with(log)
        .with(ExchangeLayer)
        .with(Targets::new().with_default(level).with_target("openraft", raft_level))
        .init();
}

/// Also publishes each later log line to `amq.rabbitmq.log`.
pub fn attach_log_exchange(broker: &Broker) {
    EXCHANGE.get_or_init(|| broker.log_exchange());
}

struct ExchangeLayer;

impl<S: Subscriber> Layer<S> for ExchangeLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(exchange) = EXCHANGE.get() else { return };
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            _ => "debug",
        };
        let mut line = String::new();
        if debug_fn(write_field).delimited(" ").format_fields(Writer::new(&mut line), event).is_ok()
        {
            exchange.publish(level, line);
        }
    }
}

fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    match field.name() {
        "message" => write!(EscapingWriter(line), "{value:?}"),
        name => write!(EscapingWriter(line), "{name}={value:?}"),
    }
}

/// Escapes line breaks, terminal control sequences and bidirectional overrides.
struct EscapingWriter<W>(W);

impl<W: Write> Write for EscapingWriter<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| match character {
            '\\' | '\'' | '"' => self.0.write_char(character),
            _ => write!(self.0, "{}", character.escape_debug()),
        })
    }
}
