//! The SUBSCRIBE and UNSUBSCRIBE frames, and the subscriptions that `reply-to` implies.

use std::sync::Arc;

use trivium_broker::{
    Ack, Bind, CommitToken, Permission, QueueOptions, Subscribe, Table, TableBuf, Target,
};

use super::subscription::{
    AckMode, Subscription, SubscriptionRequest, build_name_from_id, get_subscription_name,
};
use super::{Session, queues};
use crate::destination::Destination;
use crate::error::{Result, error};
use crate::frame::{Frame, build_header_error, to_text};

impl Session {
    pub(super) async fn on_subscribe(&mut self, frame: &Frame<'_>) -> Result<()> {
        let (destination, _) = Destination::from_frame(frame)?;
        let (name, ack) =
            (self.check_name(get_subscription_name(frame)?)?, AckMode::from_frame(frame)?);
        let prefetch = frame.get_number("prefetch-count")?.unwrap_or(0);
        let mut arguments = TableBuf::default();
        if let Some(priority) = frame.get_number::<i64>("x-priority")? {
            arguments.push("x-priority", priority);
        }

        let is_to_topic = matches!(destination, Destination::Topic(_));
        let mut binding = None;
        let (queue, commit_token) = match &destination {
            Destination::ExistingQueue(queue) => (to_text(queue).into(), CommitToken::DONE),
            Destination::Queue(queue) => {
                let queue = self
                    .client
                    .declare_queue(&to_text(queue), queues::build_subscribe_queue_options(frame)?)
                    .await?;
                (queue.name, queue.commit_token)
            }
            _ => {
                let (exchange, key) = destination.address();
                binding = Some(Box::new((to_text(exchange).into(), key.into())));
                self.bind_queue(frame, &destination).await?
            }
        };
        let options = Subscribe { prefetch, arguments: arguments.as_table(), ..Default::default() };
        self.start_subscription(
            SubscriptionRequest { name, ack, queue, is_to_topic, binding },
            options,
        )
        .await?;
        self.queue_receipt(frame.receipt(), commit_token);
        Ok(())
    }

    /// Requeues the subscription's unacknowledged messages, since no ACK can refer to them
    /// afterwards.
    pub(super) async fn on_unsubscribe(&mut self, frame: &Frame<'_>) -> Result<()> {
        let (name, is_durable) = (get_subscription_name(frame)?, queues::is_durable(frame)?);
        let subscription = self.subscriptions.remove(&name).ok_or_else(|| {
            error!(
                "No subscription found",
                "No subscription is identified by '{}'\n",
                to_text(&name)
            )
        })?;
        self.client.unsubscribe_and_requeue(subscription.id).wait().await;
        let mut commit_token = CommitToken::DONE;
        if is_durable && subscription.is_to_topic {
            (_, commit_token) = self.client.delete_queue(&subscription.queue, false, false).await?;
        }
        self.queue_receipt(frame.receipt(), commit_token);
        Ok(())
    }

    /// Declares the session's queue for `reply_to`, and subscribes to it with `reply_to` as the id.
    pub(super) async fn subscribe_to_temp_queue(&mut self, reply_to: &[u8]) -> Result<()> {
        let name = self.check_name(build_name_from_id(reply_to))?;
        let options = QueueOptions { exclusive: true, auto_delete: true, ..Default::default() };
        let queue = self.client.declare_queue("", options).await?.name;
        let request = SubscriptionRequest {
            name,
            ack: AckMode::Auto,
            queue,
            is_to_topic: false,
            binding: None,
        };
        self.start_subscription(request, Subscribe::default()).await
    }

    /// Fails if the session subscribes to a topic or an exchange that it may no longer read.
    pub(super) fn check_bindings(&mut self) -> Result<()> {
        for (exchange, key) in
            self.subscriptions.iter().filter_map(|subscription| subscription.binding.as_deref())
        {
            self.client.check_topic(Permission::Read, exchange, key)?;
        }
        Ok(())
    }

    /// Checks that a new subscription's `name` is unused, and can be written in a MESSAGE header.
    fn check_name(&self, name: Arc<[u8]>) -> Result<Arc<[u8]>> {
        if self.subscriptions.find_by_name(&name).is_some() {
            return Err(error!(
                "Duplicated subscription identifier",
                "A subscription identified by '{}' already exists.",
                to_text(&name)
            ));
        }
        if !self.version.escape(&name, &mut Vec::new()) {
            return Err(build_header_error(b"id", &name, "on one line"));
        }
        Ok(name)
    }

    async fn bind_queue(
        &mut self,
        frame: &Frame<'_>,
        destination: &Destination<'_>,
    ) -> Result<(Box<str>, CommitToken)> {
        let name = queues::get_binding_queue_name(frame, destination)?;
        let queue = self
            .client
            .declare_queue(&name, queues::build_binding_queue_options(frame, destination)?)
            .await?;
        let (exchange, key) = destination.address();
        let (source, key) = (&*to_text(exchange), &*to_text(key));
        let target = Target::Queue(&queue.name);
        let bind = Bind { source, target, key, arguments: Table::default() };
        let bind_result = match self.client.check_queue(Permission::Read, &queue.name) {
            Ok(()) => self.client.bind(bind).await,
            Err(error) => Err(error),
        };
        match bind_result {
            Ok(commit_token) => Ok((queue.name, commit_token.merge(queue.commit_token))),
            Err(error) => {
                // An auto-delete queue that has never had a consumer is not deleted automatically.
                if queue.is_new {
                    self.client.delete_queue(&queue.name, true, false).await?;
                }
                Err(error.into())
            }
        }
    }

    async fn start_subscription(
        &mut self,
        request: SubscriptionRequest,
        options: Subscribe<'_>,
    ) -> Result<()> {
        let ack = if request.ack == AckMode::Auto { Ack::Auto } else { Ack::Manual };
        let options = Subscribe { ack, tag: &to_text(&request.name), ..options };
        let id = self.client.subscribe(self.channel, &request.queue, options).await?;
        self.subscriptions.insert(Subscription::new(id, request, self.version, &self.name));
        Ok(())
    }
}
