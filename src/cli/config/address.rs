//! The address of a listener.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

/// `PORT`, `HOST:PORT` or `off`.
#[derive(Clone, Copy)]
pub enum Address {
    Off,
    Port(u16),
    Full(SocketAddr),
}

impl Address {
    /// Returns the socket address, or `None` for `off`. A bare port uses the IP address `bind`.
    pub fn resolve(self, bind: IpAddr) -> Option<SocketAddr> {
        match self {
            Self::Off => None,
            Self::Port(port) => Some(SocketAddr::new(bind, port)),
            Self::Full(address) => Some(address),
        }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim_start_matches(':').parse() {
            Ok(port) => Ok(Self::Port(port)),
            Err(_) if text == "off" => Ok(Self::Off),
            Err(_) if !text.contains(':') => {
                Err("give a port up to 65535, HOST:PORT or off".into())
            }
            Err(_) => {
                let first = text.to_socket_addrs().map_err(|error| error.to_string())?.next();
                first.map(Self::Full).ok_or_else(|| "the host has no address".into())
            }
        }
    }
}
