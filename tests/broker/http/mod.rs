//! The management API, tested together with real clients of the other protocols.

mod access;
mod atomicity;
mod browser;
mod clients;
mod definitions;
mod disk_usage;
mod extensions;
mod imports;
mod lists;
mod messages;
mod node;
mod parity;
mod policies;
mod revocation;
mod startup_import;
mod topology;
mod users;

use crate::harness::TestBroker;
use crate::harness::http::HttpClient;

async fn start_broker() -> (TestBroker, HttpClient) {
    let broker = TestBroker::start_with(|config| {
        config.settings.access.rejection_delay = std::time::Duration::ZERO;
    })
    .await;
    let http = HttpClient::as_guest(&broker);
    (broker, http)
}
