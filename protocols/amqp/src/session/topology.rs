//! The methods of the exchange and queue classes.

use amq_protocol::protocol::{AMQPClass, exchange, queue};
use amq_protocol::types::{FieldTable, ShortString};
use trivium_broker::{Bind, Client, CommitToken, ExchangeOptions, QueueOptions, Target};

use super::channel::{Channel, build_invalid_method_error};
use super::consume::clamp_count;
use crate::error::Result;
use crate::method::{class, convert_table};

/// The reply, or `None` with `nowait`, and the commit token that it waits for.
type MethodResponse = (Option<AMQPClass>, CommitToken);

/// The arguments of a method that adds or removes a binding.
struct BindingArguments<'a> {
    source: &'a ShortString,
    target: Target<'a>,
    key: &'a str,
    arguments: &'a FieldTable,
}

#[derive(Clone, Copy)]
enum BindingChange {
    Add,
    Remove,
}

impl Channel {
    pub async fn on_exchange(
        &mut self,
        client: &mut Client,
        method: &exchange::AMQPMethod,
    ) -> Result<MethodResponse> {
        use exchange::AMQPMethod as Exchange;
        let (nowait, reply, commit_token) = match method {
            Exchange::Bind(exchange::Bind {
                source,
                destination,
                routing_key,
                nowait,
                arguments,
            })
            | Exchange::Unbind(exchange::Unbind {
                source,
                destination,
                routing_key,
                nowait,
                arguments,
            }) => {
                let (change, reply) = match method {
                    Exchange::Bind(_) => (BindingChange::Add, class!(exchange::BindOk {})),
                    _ => (BindingChange::Remove, class!(exchange::UnbindOk {})),
                };
                let (target, key) = (Target::Exchange(destination.as_str()), routing_key.as_str());
                let binding = BindingArguments { source, target, key, arguments };
                (*nowait, reply, change_binding(client, change, binding).await?)
            }
            Exchange::Declare(request) => {
                let commit_token = declare_exchange(client, request).await?;
                (request.nowait, class!(exchange::DeclareOk {}), commit_token)
            }
            Exchange::Delete(exchange::Delete { exchange, if_unused, nowait }) => {
                let commit_token = client.delete_exchange(exchange.as_str(), *if_unused).await?;
                (*nowait, class!(exchange::DeleteOk {}), commit_token)
            }
            _ => return Err(build_invalid_method_error()),
        };
        Ok(((!nowait).then_some(reply), commit_token))
    }

    pub async fn on_queue(
        &mut self,
        client: &mut Client,
        method: &queue::AMQPMethod,
    ) -> Result<MethodResponse> {
        use queue::AMQPMethod as Queue;
        let (nowait, reply, commit_token) = match method {
            Queue::Bind(queue::Bind { queue, exchange, routing_key, arguments, .. })
            | Queue::Unbind(queue::Unbind { queue, exchange, routing_key, arguments }) => {
                let (change, nowait, reply) = match method {
                    Queue::Bind(bind) => {
                        (BindingChange::Add, bind.nowait, class!(queue::BindOk {}))
                    }
                    _ => (BindingChange::Remove, false, class!(queue::UnbindOk {})),
                };
                let name = self.resolve_queue_name(queue.as_str())?;
                let key = if queue.is_empty() && routing_key.is_empty() {
                    name
                } else {
                    routing_key.as_str()
                };
                let binding = BindingArguments {
                    source: exchange,
                    target: Target::Queue(name),
                    key,
                    arguments,
                };
                (nowait, reply, change_binding(client, change, binding).await?)
            }
            Queue::Declare(request) => {
                let (reply, commit_token) = self.declare_queue(client, request).await?;
                (request.nowait, reply, commit_token)
            }
            Queue::Purge(queue::Purge { queue, nowait }) => {
                let name = self.resolve_queue_name(queue.as_str())?;
                let (count, commit_token) = client.purge_queue(name).await?;
                (
                    *nowait,
                    class!(queue::PurgeOk { message_count: clamp_count(count) }),
                    commit_token,
                )
            }
            Queue::Delete(queue::Delete { queue, if_unused, if_empty, nowait }) => {
                let name = self.resolve_queue_name(queue.as_str())?;
                let (count, commit_token) =
                    client.delete_queue(name, *if_unused, *if_empty).await?;
                (
                    *nowait,
                    class!(queue::DeleteOk { message_count: clamp_count(count) }),
                    commit_token,
                )
            }
            _ => return Err(build_invalid_method_error()),
        };
        Ok(((!nowait).then_some(reply), commit_token))
    }

    async fn declare_queue(
        &mut self,
        client: &mut Client,
        declare: &queue::Declare,
    ) -> Result<(AMQPClass, CommitToken)> {
        let &queue::Declare {
            ref queue,
            passive,
            durable,
            exclusive,
            auto_delete,
            ref arguments,
            ..
        } = declare;
        let status = if passive {
            client.inspect_queue(queue.as_str()).await?
        } else {
            let arguments = convert_table(arguments)?;
            let options = QueueOptions { durable, exclusive, auto_delete, arguments };
            client.declare_queue(queue.as_str(), options).await?
        };
        let (message_count, consumer_count) =
            (clamp_count(status.messages), clamp_count(status.consumers as u64));
        let reply = class!(queue::DeclareOk {
            queue: (*status.name).into(),
            message_count,
            consumer_count
        });
        self.last_queue = Some(status.name);
        Ok((reply, status.commit_token))
    }
}

async fn declare_exchange(client: &mut Client, declare: &exchange::Declare) -> Result<CommitToken> {
    let &exchange::Declare {
        ref exchange,
        ref kind,
        passive,
        durable,
        auto_delete,
        internal,
        ref arguments,
        ..
    } = declare;
    if passive {
        client.inspect_exchange(exchange.as_str())?;
        return Ok(CommitToken::DONE);
    }
    let options = ExchangeOptions {
        kind: kind.to_string(),
        durable,
        auto_delete,
        internal,
        arguments: convert_table(arguments)?,
    };
    Ok(client.declare_exchange(exchange.as_str(), options).await?)
}

async fn change_binding(
    client: &mut Client,
    change: BindingChange,
    BindingArguments { source, target, key, arguments }: BindingArguments<'_>,
) -> Result<CommitToken> {
    let arguments = convert_table(arguments)?;
    let bind = Bind { source: source.as_str(), target, key, arguments: arguments.as_table() };
    Ok(match change {
        BindingChange::Add => client.bind(bind).await?,
        BindingChange::Remove => client.unbind(bind).await?,
    })
}
