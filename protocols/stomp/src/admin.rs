//! Reading STOMP's destinations for the Admin API.

use trivium_broker::adapter::ProtocolHandler;
use trivium_broker::{Address, Error, Result};

use crate::destination::Destination;
use crate::frame::to_text;

pub struct Destinations;

impl ProtocolHandler for Destinations {
    fn parse_address(&self, address: &str) -> Result<Address> {
        let invalid =
            |_| Error::PreconditionFailed(format!("'{address}' is not a STOMP destination").into());
        let destination = Destination::parse(address.as_bytes()).map_err(invalid)?;
        let (exchange, key) = destination.address();
        Ok(Address { exchange: to_text(exchange).into(), key: key.into(), delay_ms: None })
    }
}
