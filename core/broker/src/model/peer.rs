//! The remote end of a connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::Waker;

/// The other end of a connection.
#[derive(Clone, Debug)]
pub struct Peer {
    /// The peer's address.
    pub address: SocketAddr,
    /// The address that the peer connected to.
    pub local_address: SocketAddr,
    /// The connection is encrypted.
    pub is_tls: bool,
    /// The connection is a WebSocket.
    pub is_web: bool,
    /// The name in the peer's client certificate, if it has presented a trusted one.
    pub certificate_name: Option<Box<str>>,
    /// The `Origin` header of the web page that made the connection, if a browser sent one.
    pub origin: Option<Box<str>>,
    /// The peer's HTTP request has a [header that proxies add](Peer::has_proxy_header), so
    /// `address` may be a proxy's.
    pub is_forwarded: bool,
    /// Makes the driver call [`Adapter::send`], and [`Adapter::receive`] if that was paused.
    pub waker: Waker,
}

impl Peer {
    /// The other end of a plain TCP connection.
    pub fn new(address: SocketAddr, local_address: SocketAddr, waker: Waker) -> Self {
        Self {
            address,
            local_address,
            is_tls: false,
            is_web: false,
            certificate_name: None,
            origin: None,
            is_forwarded: false,
            waker,
        }
    }

    /// A client within this process, which counts as one on loopback.
    pub fn in_process(waker: Waker) -> Self {
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        Self::new(address, address, waker)
    }
}

/// The network that per-peer limits apply to: an IPv4 address, or the /64 that one machine can
/// choose its IPv6 addresses from.
pub fn get_network(address: SocketAddr) -> IpAddr {
    match address.ip().to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip => ip,
    }
}

/// The name prefixes of the headers that proxies and CDNs add to a request.
const PROXY_HEADER_PREFIXES: &[&str] = &[
    "cf-connecting-ip",
    "client-ip",
    "fastly-client-ip",
    "forwarded",
    "true-client-ip",
    "via",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-envoy-external-address",
    "x-forwarded",
    "x-original-forwarded",
    "x-real-ip",
];

impl Peer {
    /// Whether one of an HTTP request's lowercase `header_names` shows that a proxy has forwarded it.
    /// The value is not read: the client can set it.
    pub fn has_proxy_header<'a>(mut header_names: impl Iterator<Item = &'a str>) -> bool {
        header_names.any(|name| PROXY_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
    }

    /// Whether the peer is on the broker's machine. A proxy's clients also connect from loopback.
    pub fn is_local(&self) -> bool {
        self.address.ip().to_canonical().is_loopback() && !self.is_forwarded
    }
}
