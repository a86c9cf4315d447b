//! Reads what a firehose copy reports about its original message.

use super::table::Table;
use super::{Message, iter_keys};

/// The exchange and the routing keys of the message that a firehose `copy` reports.
pub(crate) fn get_reported_address(copy: &Message) -> Option<(&[u8], impl Iterator<Item = &[u8]>)> {
    let headers = copy.headers();
    Some((headers.get("exchange_name")?.as_text()?, iter_keys(headers.get("routing_keys"))))
}

/// The headers of the message that a firehose `copy` reports.
pub(crate) fn get_reported_headers(copy: &Message) -> Option<Table<'_>> {
    copy.headers().get("properties")?.as_table()?.get("headers")?.as_table()
}

/// The exchange that the firehose publishes to.
pub(crate) const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";
