//! Connects permission checks to a vhost, which the `auth` module does not depend on.

use super::Vhost;
use crate::auth::principal::{AuthContext, ExchangeLookup, Principal};
use crate::auth::user::User;
use crate::context::connection_info::ConnectionInfo;
use crate::model::message::table::Table;
use crate::model::protocol::Protocol;

impl Vhost {
    /// The context in which the permissions of a connected client are checked.
    #[inline]
    pub fn get_client_auth_context<'a>(&'a self, client: &'a ConnectionInfo) -> AuthContext<'a> {
        self.build_auth_context(&client.user, client.client_id(), client.protocol == Protocol::Mqtt)
    }

    /// The context in which the permissions of `principal` are checked.
    #[inline]
    pub fn get_principal_auth_context<'a>(&'a self, principal: &'a Principal) -> AuthContext<'a> {
        self.build_auth_context(
            &principal.user,
            principal.client_id.as_deref(),
            principal.swaps_keys,
        )
    }

    /// Deserializes the result of [`AuthContext::to_record`].
    pub fn restore_principal(&self, record: Table<'_>) -> Principal {
        Principal::from_record(record, &self.context.users, &self.context.settings.clock)
    }

    #[inline]
    fn build_auth_context<'a>(
        &'a self,
        user: &'a User,
        client_id: Option<&'a str>,
        swaps_keys: bool,
    ) -> AuthContext<'a> {
        let (vhost_name, users) = (&*self.name, &self.context.users);
        AuthContext { user, vhost_name, users, exchanges: self, client_id, swaps_keys }
    }
}

impl ExchangeLookup for Vhost {
    fn is_topic(&self, name: &[u8]) -> bool {
        let exchange = str::from_utf8(name).ok().and_then(|name| self.exchanges.get(name));
        exchange.is_some_and(|exchange| exchange.options.kind == "topic")
    }
}
