//! A group's RPCs to its other replicas, over the peer connections.

use std::future::Future;
use std::io;
use std::sync::Arc;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use trivium_broker::cluster::{GroupId, NodeId};

use super::log::RaftLog;
use super::snapshot::{self, ReceivedSnapshot};
use super::state_machine::StateMachine;
use super::{Types, Vote};
use crate::cluster::NodeContext;
use crate::net::{RpcRequest, RpcResponse};

/// RPCs have no timeouts of their own: an idle connection is closed, which fails them.
#[derive(Clone)]
pub struct RaftNetwork {
    context: Arc<NodeContext>,
    machine: StateMachine,
    log: RaftLog,
    target: NodeId,
}

impl RaftNetwork {
    pub fn new(context: &Arc<NodeContext>, machine: &StateMachine, log: &RaftLog) -> Self {
        Self {
            context: context.clone(),
            machine: machine.clone(),
            log: log.clone(),
            target: context.id,
        }
    }

    async fn request_vote(
        &self,
        call: fn(GroupId, VoteRequest<Types>) -> RpcRequest,
        request: VoteRequest<Types>,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if !self.log.may_elect(&request) {
            return Err(build_unreachable_error().into());
        }
        match self.context.call(self.target, call(self.machine.group, request)).await {
            Some(RpcResponse::Vote(response)) => Ok(response),
            _ => Err(build_unreachable_error().into()),
        }
    }
}

fn build_unreachable_error() -> Unreachable<Types> {
    Unreachable::new(&io::Error::other("the node cannot be reached, or has no such replica"))
}

impl RaftNetworkFactory<Types> for RaftNetwork {
    type Network = Self;

    async fn new_client(&mut self, target: NodeId, _: &EmptyNode) -> Self {
        Self { target, ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for RaftNetwork {
    type SnapshotData = Option<ReceivedSnapshot>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        match self.context.call(self.target, RpcRequest::Append(self.machine.group, request)).await
        {
            Some(RpcResponse::Append(result)) => Ok(result.map_err(Into::into)),
            _ => Err(build_unreachable_error().into()),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(RpcRequest::Vote, request).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(RpcRequest::PreVote, request).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        match self
            .context
            .call(self.target, RpcRequest::TransferLeader(self.machine.group, request))
            .await
        {
            Some(RpcResponse::TransferLeader(response)) => Ok(response),
            _ => Err(build_unreachable_error().into()),
        }
    }

    /// Sends the current state, which is at least as recent as the position that openraft requests.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        _: SnapshotOf<Types, Option<ReceivedSnapshot>>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancelled => Err(closed.into()),
            sent = snapshot::send_snapshot(&self.context, &self.machine, self.target, vote) => {
                sent.ok_or_else(|| build_unreachable_error().into())
            }
        }
    }
}
