//! Resolves the listener settings to socket addresses.

use std::net::{IpAddr, Ipv4Addr};

use super::Options;
use super::address::Address;
use crate::{ClientCert, Config, Listener};

impl Options {
    /// Adds the listeners that are not `off` to `config`, whose `tls` must be set already.
    pub(super) fn add_listeners(&self, config: &mut Config) {
        // A plain listener would let network clients bypass the required certificate.
        let restricts_plain = self.bind.is_some_and(|ip| !ip.to_canonical().is_loopback())
            && (config.tls.as_ref())
                .is_some_and(|tls| tls.ca.is_some() && tls.client_cert == ClientCert::Required);
        for &listener in Listener::VARIANTS {
            let configured = self.get_configured_address(listener);
            let is_available = !listener.is_tls() || config.tls.is_some();
            let default_port = listener.default_port().filter(|_| is_available);
            let Some(address) = configured.or(default_port.map(Address::Port)) else { continue };
            let is_restricted = restricts_plain && configured.is_none() && !listener.is_tls();
            let bind = self.bind.filter(|_| !is_restricted);
            let Some(socket_address) =
                address.resolve(bind.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST)))
            else {
                continue;
            };
            config.listeners.push((listener, socket_address));
            if bind.is_none() && matches!(address, Address::Port(_)) {
                config.ipv6_loopback.push(listener);
            }
            // Brokers with different `bind` addresses on one machine share its loopback ports.
            if is_restricted || listener.is_management() && configured.is_none() {
                config.movable.push(listener);
            }
            if is_restricted {
                tracing::info!(
                    "{listener} listens on loopback only, because client certificates are required; \
                     set {listener} to serve the network without TLS"
                );
            }
        }
    }

    /// Returns the value of the flag of `listener`, from any configuration layer.
    fn get_configured_address(&self, listener: Listener) -> Option<Address> {
        match listener {
            Listener::Amqp => self.amqp,
            Listener::Mqtt => self.mqtt,
            Listener::Stomp => self.stomp,
            Listener::WebStomp => self.web_stomp,
            Listener::WebMqtt => self.web_mqtt,
            Listener::Http => self.http,
            Listener::Metrics => Some(self.metrics),
            Listener::Amqps => self.amqps,
            Listener::Mqtts => self.mqtts,
            Listener::Stomps => self.stomps,
            Listener::WebStompTls => self.web_stomp_tls,
            Listener::WebMqttTls => self.web_mqtt_tls,
            Listener::Https => self.https,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};

    use super::*;

    #[test]
    fn every_listener_has_a_flag_whose_help_states_its_default_port() {
        let command = Options::augment_args(Command::new("serve"));
        for listener in Listener::VARIANTS {
            let name = listener.to_string();
            let flag = command.get_arguments().find(|flag| flag.get_long() == Some(&name));
            let flag = flag.unwrap_or_else(|| panic!("the flag --{name} is missing"));
            if let Some(port) = listener.default_port() {
                let help = flag.get_help().unwrap().to_string();
                assert!(help.contains(&format!("[default: {port}")), "--{name}: {help}");
            }
        }
    }
}
