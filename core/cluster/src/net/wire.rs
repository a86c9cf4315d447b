//! The peer protocol. Each frame is `length u32, version u8`, big-endian, and then one of these
//! types in postcard's encoding.
//!
//! Nodes of different releases must understand each other, so that a cluster is upgraded one node at a
//! time. A later release may make only these changes, and keeps the version:
//!
//! | Change | An earlier release |
//! |---|---|
//! | A field at the end of a frame | Ignores it |
//! | A variant before `Unknown` | Ignores a frame or a consumer message, and rejects a hello, a request or a query |
//! | A variant at the end of another enum | Cannot decode it, so it is used only once every member has announced it in its status |

use std::io;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{ReadHalf, WriteHalf};
use tokio_io_timeout::TimeoutReader;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};
use trivium_broker::cluster::{ClockReading, ConsumerMessage, GroupId, NodeId, Query, Response};

use super::Connection;
use crate::forwarder::RequestBatch;
use crate::membership::ClusterMembership;
use crate::raft::{SnapshotStep, Types};
use crate::view::PeerStatus;
use crate::{NodeInfo, decode};

/// The version of the frames that this release sends, and the only one that it reads.
pub const VERSION: u8 = 3;

/// Fits the largest message in an entry that was already nearly full, after other such entries.
const FRAME_BYTES_MAX: usize = trivium_broker::limits::MESSAGE_BYTES_MAX + (64 << 20);

/// A connection's first frame.
#[derive(Serialize, Deserialize)]
pub enum Hello {
    /// `address` is the dialing node's own, and `to_name` is the name that it has for the node
    /// `to`.
    Connect {
        cluster_id: u64,
        from: NodeId,
        to: NodeId,
        address: String,
        to_name: String,
        is_relayed: bool,
    },
    Join {
        id: NodeId,
        node_info: NodeInfo,
        /// If the receiver is in no cluster yet, it may create one.
        may_bootstrap: bool,
    },
    /// After the response, the connection continues as a new one to the node `to`.
    Relay { cluster_id: u64, to: NodeId },
    #[serde(other)]
    Unknown,
}

/// The response to a [`Hello`].
#[derive(Serialize, Deserialize)]
pub enum HelloResponse {
    Connected,
    /// The cluster's id, and a membership that includes the new node.
    Joined(u64, Box<ClusterMembership>),
    Rejected(String),
    /// The caller has been removed from the cluster.
    Removed,
}

/// Every frame after the handshake.
#[derive(Serialize, Deserialize)]
pub enum Frame {
    /// The index up to which the sender has applied the catalog. It also serves as the heartbeat.
    CatalogIndex(u64),
    /// Precedes the first status, without which the receiver leads no group.
    Clock(ClockReading),
    Status(PeerStatus),
    Message(ConsumerMessage),
    Request(u64, RpcRequest),
    Response(u64, RpcResponse),
    /// The next part of an encoded frame, and whether it is the last.
    Fragment(Bytes, bool),
    #[serde(other)]
    Unknown,
}

impl Frame {
    /// Whether the frame may overtake earlier ones. Raft tolerates that, and needs it for its
    /// heartbeats.
    pub fn is_unordered(&self) -> bool {
        use RpcRequest::{Append, PreVote, TransferLeader, Vote};
        matches!(
            self,
            Self::CatalogIndex(_)
                | Self::Status(_)
                | Self::Request(_, Append(..) | Vote(..) | PreVote(..) | TransferLeader(..))
                | Self::Response(
                    _,
                    RpcResponse::Append(_) | RpcResponse::Vote(_) | RpcResponse::TransferLeader(_)
                )
        )
    }
}

#[derive(Serialize, Deserialize)]
pub enum RpcRequest {
    Query(Query),
    /// For a group's leader, or with `None` for the node itself.
    Submit(Option<GroupId>, RequestBatch),
    Append(GroupId, AppendEntriesRequest<Types>),
    Vote(GroupId, VoteRequest<Types>),
    PreVote(GroupId, VoteRequest<Types>),
    TransferLeader(GroupId, TransferLeaderRequest<Types>),
    Snapshot(GroupId, u64, SnapshotStep),
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub enum RpcResponse {
    /// The node has no such replica, or does not lead it.
    NotFound,
    Query(Response),
    /// The response to each item of a batch, and an index at which they had been applied.
    Submit(Vec<Response>, u64),
    Append(StreamAppendResult<Types>),
    Vote(VoteResponse<Types>),
    TransferLeader(TransferLeaderResponse<Types>),
    /// `Some` only for the last step of a snapshot transfer.
    Snapshot(Option<SnapshotResponse<Types>>),
    /// The request is of a later release than the responding node.
    Unsupported,
}

pub struct FrameReader(
    FramedRead<Pin<Box<TimeoutReader<ReadHalf<Connection>>>>, LengthDelimitedCodec>,
);

pub struct FrameWriter(FramedWrite<WriteHalf<Connection>, LengthDelimitedCodec>);

pub fn split_connection(connection: Connection) -> (FrameReader, FrameWriter) {
    let codec = || LengthDelimitedCodec::builder().max_frame_length(FRAME_BYTES_MAX).new_codec();
    let (read, write) = tokio::io::split(connection);
    let read = Box::pin(TimeoutReader::new(read));
    (FrameReader(FramedRead::new(read, codec())), FrameWriter(FramedWrite::new(write, codec())))
}

impl FrameReader {
    /// Makes reads fail after `timeout` without input.
    pub fn set_read_timeout(&mut self, timeout: Duration) {
        self.0.get_mut().as_mut().set_timeout_pinned(Some(timeout));
    }

    pub async fn read<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        parse_frame(&self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??)
    }
}

impl FrameWriter {
    /// Writes a frame without flushing.
    pub async fn feed(&mut self, frame: impl Serialize) -> io::Result<()> {
        self.feed_encoded(encode_frame(frame)?).await
    }

    pub async fn feed_encoded(&mut self, frame: Bytes) -> io::Result<()> {
        self.0.feed(frame).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        SinkExt::<Bytes>::flush(&mut self.0).await
    }

    pub async fn send(&mut self, frame: impl Serialize) -> io::Result<()> {
        self.feed(frame).await?;
        self.flush().await
    }
}

/// Copies bytes both ways between a connection with no buffered frames and `target`, until either
/// fails or closes.
pub async fn splice(
    (reader, writer): (FrameReader, FrameWriter),
    target: Connection,
) -> io::Result<u64> {
    let (mut reader, mut writer) = (reader.0.into_inner(), writer.0.into_inner());
    let (mut target_reader, mut target_writer) = tokio::io::split(target);
    tokio::select! {
        biased;
        result = tokio::io::copy(&mut reader, &mut target_writer) => result,
        result = tokio::io::copy(&mut target_reader, &mut writer) => result,
    }
}

pub fn encode_frame(frame: impl Serialize) -> io::Result<Bytes> {
    postcard::to_stdvec(&(VERSION, frame)).map(Bytes::from).map_err(io::Error::other)
}

pub fn parse_frame<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    match frame {
        [VERSION, rest @ ..] => decode(rest),
        [version, ..] => Err(io::Error::other(format!(
            "the peer uses version {version} of the peer protocol, and this node uses \
                 {VERSION}"
        ))),
        [] => Err(io::Error::other("a frame is empty")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_to_hex(frame: impl Serialize) -> String {
        encode_frame(frame).unwrap().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    #[test]
    fn encodings_of_this_version_do_not_change() {
        let connect = Hello::Connect {
            cluster_id: 1,
            from: 2,
            to: 3,
            address: "a".into(),
            to_name: "b".into(),
            is_relayed: true,
        };
        assert_eq!(encode_to_hex(connect), "03000102030161016201");
        assert_eq!(encode_to_hex(HelloResponse::Removed), "0303");
        assert_eq!(encode_to_hex(Frame::Status(PeerStatus::default())), "030200000000000000");
        assert_eq!(encode_to_hex(Frame::Fragment("x".into(), true)), "0306017801");
        let batch = RequestBatch { origin: 1, serial: (2, 3), catalog_index: 4, items: Vec::new() };
        let submit = Frame::Request(9, RpcRequest::Submit(Some(GroupId::CATALOG), batch));
        assert_eq!(encode_to_hex(submit), "0304090101000102030400");
        assert_eq!(encode_to_hex(Frame::Response(9, RpcResponse::Unsupported)), "03050907");
    }

    #[test]
    fn additions_of_a_later_release_are_decoded() {
        fn parse<T: DeserializeOwned>(later: impl Serialize) -> T {
            parse_frame(&encode_frame(later).unwrap()).unwrap()
        }
        let (variant, fields) = (100_u32, ("new", 300_u64));
        let status = PeerStatus { has_alarm: true, ..PeerStatus::default() };
        let extended_status = parse((Frame::Status(status.clone()), fields));
        assert!(matches!(extended_status, Frame::Status(decoded) if decoded == status));
        assert!(matches!(parse((variant, fields)), Hello::Unknown));
        assert!(matches!(parse((variant, fields)), Frame::Unknown));

        let (message_tag, request_tag, query_tag, request_id) = (3_u32, 4_u32, 0_u32, 9_u64);
        let request = parse((request_tag, request_id, variant, fields));
        assert!(matches!(request, Frame::Request(9, RpcRequest::Unknown)));
        let query = parse((request_tag, request_id, query_tag, variant, fields));
        assert!(matches!(query, Frame::Request(9, RpcRequest::Query(_))));
        let consumer_id = (1_u64, 2_u64);
        assert!(matches!(parse((message_tag, consumer_id, variant, fields)), Frame::Message(_)));
    }
}
