//! What occupies a node's disk.

use serde_json::{Value as Json, json};
use trivium_broker::admin::{DiskUsage, SpaceOwner, SpaceOwnerKind};

use super::nodes;
use crate::context::{Reply, RequestContext};
use crate::error::Result;

pub fn get_node_usage(context: &RequestContext) -> Result<Reply> {
    context.admin.node()?;
    nodes::run_on_node(context, get_local_usage)
}

pub fn get_local_usage(context: &RequestContext) -> Result<Reply> {
    let DiskUsage { largest_owners, offline_sessions, file_system } =
        context.admin.get_disk_usage()?;
    let mut usage = json!({
        "largest": Json::from_iter(largest_owners.iter().map(describe_owner)),
        "offline_sessions": {
            "count": offline_sessions.session_count,
            "messages": offline_sessions.message_count,
            "bytes": offline_sessions.bytes,
            "partial": offline_sessions.is_partial,
        },
    });
    if let Some(file_system) = file_system {
        usage["file_system"] = json!({
            "total_bytes": file_system.total_bytes,
            "data_directory_bytes": file_system.data_directory_bytes,
            "reserve_bytes": file_system.reserve_bytes,
            "other_files_bytes": file_system.other_files_bytes,
        });
    }
    Reply::json(usage)
}

fn describe_owner(SpaceOwner { kind, vhost, name, message_count, bytes }: &SpaceOwner) -> Json {
    let kind = match kind {
        SpaceOwnerKind::Queue => "queue",
        SpaceOwnerKind::Exchange => "exchange",
        SpaceOwnerKind::OfflineSession => "offline_session",
        SpaceOwnerKind::Retained => "retained",
    };
    json!({"kind": kind, "vhost": vhost, "name": name, "messages": message_count, "bytes": bytes})
}
