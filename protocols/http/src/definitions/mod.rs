//! Definitions: all declared objects and settings, as one file in RabbitMQ's format.

mod apply;
mod compat;
mod export;
mod history;
mod items;
mod parse;
mod startup;
mod topology;

use axum::body::Bytes;
use axum::http::header;
use futures_util::{FutureExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use trivium_broker::{Broker, Tag};

pub use self::export::{export_definitions, export_parameters};
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Tags};
use crate::resources::bindings::Binding;
use crate::resources::exchanges::Exchange;
use crate::resources::parameters::GlobalParameter;
use crate::resources::permissions::{Permission, TopicPermission};
use crate::resources::policies::Policy;
use crate::resources::queues::Queue;
use crate::resources::quotas::Limits;
use crate::resources::users::User;
use crate::resources::vhosts::Metadata;

pub const OPERATOR_POLICY: &str = "operator_policy";
pub const VHOST_LIMITS: &str = "vhost-limits";

/// The first five lists are omitted from the export of one vhost, whose items have no `vhost`
/// field.
#[derive(Default, Serialize)]
struct Definitions {
    #[serde(skip_serializing_if = "Option::is_none")]
    users: Option<Vec<User>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vhosts: Option<Vec<Vhost>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    permissions: Option<Vec<Permission>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic_permissions: Option<Vec<TopicPermission>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    global_parameters: Option<Vec<GlobalParameter>>,
    parameters: Vec<Parameter>,
    policies: Vec<Policy>,
    queues: Vec<Queue>,
    exchanges: Vec<Exchange>,
    bindings: Vec<Binding>,
}

/// Versions of RabbitMQ differ in which fields are in `metadata`. Parsing moves them all there.
#[derive(Deserialize, Serialize)]
struct Vhost {
    name: String,
    description: Option<String>,
    tags: Option<Tags>,
    default_queue_type: Option<String>,
    metadata: Option<Metadata>,
    #[serde(skip_serializing)]
    limits: Option<Limits>,
    #[serde(skip_serializing)]
    tracing: Option<Flag>,
    #[serde(skip_serializing)]
    protected_from_deletion: Option<Flag>,
}

/// An operator policy, a vhost's limits, or the settings of a component that only RabbitMQ has.
#[derive(Deserialize, Serialize)]
struct Parameter {
    #[serde(skip_serializing_if = "Option::is_none")]
    vhost: Option<String>,
    component: String,
    name: String,
    value: Box<RawValue>,
}

/// A parsed definitions file.
pub struct DefinitionsFile {
    definitions: Definitions,
    /// Whether the file names the version of the broker that exported it.
    is_export: bool,
    /// The settings of the vhost, in the export of one vhost.
    vhost_metadata: Option<Metadata>,
    /// One sentence for each part of the file that is skipped or has no effect.
    notes: Vec<String>,
}

impl DefinitionsFile {
    /// Parses `file`. Validation that needs a broker happens at import.
    pub fn parse(file: &[u8]) -> Result<Self> {
        parse::parse_file(file)
    }

    /// Whether the file defines any user.
    pub fn has_users(&self) -> bool {
        self.definitions.users.as_ref().is_some_and(|users| !users.is_empty())
    }

    /// Imports the file into `broker` atomically: on an error, nothing is applied. Logs and returns
    /// a note for each part that is skipped or has no effect. Blocks on disk I/O.
    pub fn import(self, broker: &Broker) -> Result<Vec<String>> {
        self.import_into(broker, None)
    }

    /// Imports into a starting `broker` the changes in the file since its last start, and logs
    /// those that conflict with changes made at run time. An error in the file is returned only if
    /// the broker has never imported one at a start; otherwise it is logged, and nothing is
    /// applied. Blocks on disk I/O.
    pub fn import_changes(self, broker: &Broker) -> Result<()> {
        startup::import_changes(self, &broker.admin())
    }

    fn import_into(mut self, broker: &Broker, vhost: Option<&str>) -> Result<Vec<String>> {
        compat::remove_unsupported(&mut self, vhost, &broker.admin())?;
        apply_all(&self.definitions, vhost, broker)?;
        self.log_notes();
        Ok(self.notes)
    }

    fn log_notes(&self) {
        self.notes.iter().for_each(|note| tracing::warn!("not imported: {note}"));
    }
}

/// Applies and syncs all of `definitions`, or none if there is an error in them.
fn apply_all(definitions: &Definitions, vhost: Option<&str>, broker: &Broker) -> Result<()> {
    broker.admin().apply_atomically(|admin| apply::apply_definitions(definitions, vhost, admin))
}

pub fn import_definitions(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    let vhost = context.find_segment("vhost");
    vhost.map(|name| context.admin.vhost(name)).transpose()?;
    let content_type =
        context.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let file = match content_type.and_then(|value| multer::parse_boundary(value).ok()) {
        Some(boundary) => extract_uploaded_file(context.body.clone(), boundary)?,
        None => context.body.clone(),
    };
    match DefinitionsFile::parse(&file)?.import_into(context.admin.broker(), vhost)? {
        skipped if skipped.is_empty() => Reply::no_content(),
        skipped => Reply::json(json!({"skipped": skipped})),
    }
}

/// Returns the `file` field of a multipart form.
fn extract_uploaded_file(body: Bytes, boundary: String) -> Result<Bytes> {
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, ApiError>(body)]), boundary);
    let find = async {
        while let Some(field) = form.next_field().await? {
            if field.name() == Some("file") {
                return field.bytes().await.map(Some);
            }
        }
        Ok(None)
    };
    match find.now_or_never() {
        Some(Ok(Some(file))) => Ok(file),
        Some(Err(error)) => {
            Err(ApiError::bad_request(format_args!("cannot read the form's field 'file': {error}")))
        }
        Some(Ok(None)) | None => Err(ApiError::bad_request("the form has no field 'file'")),
    }
}
