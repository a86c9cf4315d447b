//! The queues and exchanges that a scenario declares, tracked so that they can be deleted.

use amq_protocol::protocol::{AMQPClass, exchange, queue};
use amq_protocol::types::FieldTable;
use anyhow::Result;

use super::args::BrokerArgs;
use super::client::amqp::Channel;

/// How many requests are sent before waiting for their responses: enough to hide the round trip,
/// and few enough that the responses fit in the socket buffer.
pub const PIPELINE_DEPTH: usize = 100;

/// One scenario's definitions on the broker.
pub struct Topology<'a> {
    broker: &'a BrokerArgs,
    prefix: String,
    /// Opened on first use, since the broker of an MQTT scenario need not support AMQP.
    channel: Option<Channel>,
    /// Recorded before they are declared, since a request without a response may still have
    /// succeeded.
    queues: Vec<String>,
    exchanges: Vec<String>,
}

impl<'a> Topology<'a> {
    pub fn new(broker: &'a BrokerArgs) -> Self {
        let prefix = format!("bench-{:06x}", fastrand::u32(..1 << 24));
        Self { broker, prefix, channel: None, queues: Vec::new(), exchanges: Vec::new() }
    }

    /// Builds a name that no other run is likely to use. It is short, since it is sent with every
    /// message.
    pub fn build_name(&self, suffix: impl std::fmt::Display) -> String {
        format!("{}.{suffix}", self.prefix)
    }

    pub fn declare_exchange(
        &mut self,
        name: &str,
        kind: &str,
        durable: bool,
        arguments: FieldTable,
    ) -> Result<()> {
        self.get_channel()?;
        self.exchanges.push(name.to_owned());
        let declare = exchange::Declare {
            exchange: name.into(),
            kind: kind.into(),
            durable,
            arguments,
            ..Default::default()
        };
        self.get_channel()?.call(AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)))
    }

    pub fn declare_queues(
        &mut self,
        names: &[String],
        durable: bool,
        arguments: &FieldTable,
    ) -> Result<()> {
        self.get_channel()?;
        self.queues.extend_from_slice(names);
        self.send_pipelined(names.iter().map(|name| {
            AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
                queue: name.as_str().into(),
                durable,
                arguments: arguments.clone(),
                ..Default::default()
            }))
        }))
    }

    /// Binds queues to `exchange`; each binding is a queue, a key and arguments.
    pub fn bind<'q>(
        &mut self,
        exchange: &str,
        bindings: impl Iterator<Item = (&'q String, String, FieldTable)>,
    ) -> Result<()> {
        self.send_pipelined(bindings.map(|(queue, key, arguments)| {
            AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind {
                queue: queue.as_str().into(),
                exchange: exchange.into(),
                routing_key: key.into(),
                nowait: false,
                arguments,
            }))
        }))
    }

    /// Tracks a queue that a STOMP subscription created, since STOMP cannot delete it.
    ///
    /// This fails unless the AMQP address leads to the same broker.
    pub fn adopt_queue(&mut self, name: &str) -> Result<()> {
        let result = self.get_channel()?.get_queue_length(name).map(drop);
        match result {
            Ok(()) => self.queues.push(name.to_owned()),
            Err(_) => self.channel = None,
        }
        result
    }

    pub fn get_queue_length(&mut self, name: &str) -> Result<u64> {
        self.get_channel()?.get_queue_length(name)
    }

    /// Deletes the `count` newest queues.
    pub fn delete_queues(&mut self, count: usize) -> Result<()> {
        let remaining = self.queues.len().saturating_sub(count);
        let delete = |name: &String| {
            let delete = queue::Delete { queue: name.as_str().into(), ..Default::default() };
            AMQPClass::Queue(queue::AMQPMethod::Delete(delete))
        };
        let requests: Vec<_> = self.queues[remaining..].iter().map(delete).collect();
        self.send_pipelined(requests.into_iter())?;
        self.queues.truncate(remaining);
        Ok(())
    }

    /// Drops the connection, which a failure may have left closed or with responses outstanding.
    pub fn disconnect(&mut self) {
        self.channel = None;
    }

    /// Deletes all remaining queues and exchanges.
    pub fn delete_all(&mut self) -> Result<()> {
        self.delete_queues(self.queues.len())?;
        while let Some(name) = self.exchanges.pop() {
            let delete = exchange::Delete { exchange: name.into(), ..Default::default() };
            self.get_channel()?.call(AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete)))?;
        }
        self.channel.take().map_or(Ok(()), Channel::close)
    }

    fn send_pipelined(&mut self, requests: impl Iterator<Item = AMQPClass>) -> Result<()> {
        let mut requests = requests.peekable();
        while requests.peek().is_some() {
            self.get_channel()?.call_all(requests.by_ref().take(PIPELINE_DEPTH).collect())?;
        }
        Ok(())
    }

    fn get_channel(&mut self) -> Result<&mut Channel> {
        let channel = self.channel.take().map_or_else(|| Channel::open(self.broker), Ok)?;
        Ok(self.channel.insert(channel))
    }
}
