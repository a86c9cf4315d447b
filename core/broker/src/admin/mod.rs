//! The Admin API: all operator functions, shared by all tools.
//!
//! An [`Admin`] acts for one user, and enforces that user's tags and permissions. Operations that
//! any client can perform, such as declaring or publishing, go through a [`Client`].
//!
//! Calls may block, so do not make them on an async runtime's threads. A change takes effect
//! immediately, and is on disk after [`Admin::sync`]. Lists contain views, which are cheap until
//! more than a name is read from them; so paginate a list before reading details.

pub(crate) mod atomic;
pub(crate) mod cluster;
pub(crate) mod connections;
pub(crate) mod disk_usage;
pub(crate) mod exchanges;
pub(crate) mod explain;
pub(crate) mod held;
pub(crate) mod messages;
pub(crate) mod node;
pub(crate) mod policies;
pub(crate) mod queues;
pub(crate) mod sessions;
pub(crate) mod storage;
pub(crate) mod trace;
pub(crate) mod users;
pub(crate) mod vhosts;

use std::sync::Arc;
use std::task::Wake;
use std::thread::{self, Thread};

use pollster::FutureExt;

use crate::auth::user::{Tag, User};
use crate::broker::Broker;
use crate::broker::catalog::build_no_vhost_error;
pub use crate::broker::disk_usage::{
    DiskUsage, FileSystemUsage, OfflineSessions, SpaceOwner, SpaceOwnerKind,
};
use crate::client::Client;
use crate::context::connection_info::Introduction;
pub use crate::context::trace::event::{Actor, Event, EventKind, Subject, TraceFilter};
use crate::model::error::{Result, broker_error};
use crate::model::peer::Peer;
use crate::model::protocol::Protocol;
pub use crate::queue::browse::Browsed;
pub use crate::queue::stats::QueueFigures;
pub use crate::replication::status::{
    ClusterAdmin, ClusterNode, ClusterStatus, GroupStatus, NodeAction, NodeRole,
};
use crate::vhost::Vhost;
pub use cluster::Whereabouts;
pub use connections::{ChannelView, ConnectionView, ConsumerView};
pub use exchanges::{BindingView, ExchangeStatus, ExchangeView};
pub use explain::{Explanation, Hop, Verdict};
pub use held::HeldId;
pub use messages::{Moved, Selection};
pub use node::NodeStatus;
pub use queues::QueueView;
pub use storage::{QuarantinedQueue, StorageErrors};
pub use trace::Trace;
pub use users::{NewPassword, Permissions, TopicPermissions, UserView};
pub use vhosts::{Traffic, VhostView};

/// One user's handle to the Admin API.
#[derive(Clone)]
pub struct Admin {
    broker: Broker,
    user: User,
    /// The handle acts for the embedding program, whose user name a stored user may also have.
    is_program: bool,
}

impl Broker {
    /// The Admin API for a user who has a management tag.
    pub fn admin_for(&self, user: User) -> Result<Admin> {
        let admin = Admin { broker: self.clone(), user, is_program: false };
        admin.require(Tag::Management).map(|()| admin)
    }

    /// The Admin API for the program that runs the broker, which may do everything.
    pub fn admin(&self) -> Admin {
        Admin { broker: self.clone(), user: User::broker(), is_program: true }
    }
}

impl Admin {
    /// The user that this handle acts for.
    pub fn user(&self) -> &User {
        &self.user
    }

    /// The broker that this handle administers.
    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    /// Creates a client with the user's permissions in `vhost`. Its waker unparks the calling
    /// thread, which waits with [`thread::park`].
    pub fn client(&self, vhost: &str) -> Result<Client> {
        let peer = Peer::in_process(Arc::new(ThreadWaker(thread::current())).into());
        let introduction = Introduction { protocol: Protocol::Http, ..Introduction::default() };
        Client::new(self.find_vhost(vhost)?, self.user.clone(), &peer, introduction)
    }

    /// Waits until all changes so far are on disk.
    pub fn sync(&self) -> Result<()> {
        match &self.broker.context().replication {
            Some(replication) => replication
                .wait_until_done(replication.pending_requests.get_latest_token())
                .block_on(),
            None => Ok(self.broker.commit()?),
        }
    }

    /// Fails if the user has neither `tag` nor a tag that implies it.
    pub fn require(&self, tag: Tag) -> Result<()> {
        if self.user.has(tag) {
            return Ok(());
        }
        Err(match tag {
            Tag::Administrator => broker_error!(AccessRefused, "Not administrator user"),
            Tag::Monitoring => broker_error!(AccessRefused, "Not monitor user"),
            Tag::Policymaker => broker_error!(AccessRefused, "Not policymaker user"),
            _ => broker_error!(AccessRefused, "Not management user"),
        })
    }

    /// Returns the vhost called `name`, or if `name` is `None`, all vhosts that the user may see.
    fn select_vhosts(&self, name: Option<&str>) -> Result<Vec<Arc<Vhost>>> {
        match name {
            Some(name) => Ok(vec![self.find_vhost(name)?]),
            None => Ok(self
                .broker
                .list_vhosts()
                .into_iter()
                .filter(|vhost| self.may_see(vhost))
                .collect()),
        }
    }

    /// A vhost that the user may not see gives the same error whether it exists or not.
    fn find_vhost(&self, name: &str) -> Result<Arc<Vhost>> {
        match self.broker.find_vhost(name) {
            Some(vhost) if self.may_see(&vhost) => Ok(vhost),
            None if self.user.has(Tag::Monitoring) => Err(build_no_vhost_error(name)),
            _ => Err(broker_error!(AccessRefused, "Not_Authorized")),
        }
    }

    fn may_see(&self, vhost: &Vhost) -> bool {
        self.user.has(Tag::Monitoring) || self.user.may_access_vhost(&vhost.name)
    }
}

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
