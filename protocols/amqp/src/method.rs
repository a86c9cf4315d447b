//! The methods outside the message path, which `amq-protocol` parses and serializes.

use amq_protocol::frame::WriteContext;
use amq_protocol::protocol::{AMQPClass, gen_class, parse_class};
use amq_protocol::types::FieldTable;
use amq_protocol::types::generation::gen_field_table;
use trivium_broker::{Table, TableBuf};

use crate::error::Result;
use crate::frame::{self, Frame, FrameType, MethodId, build_frame_error};

/// `class!(queue::Declare(method))` constructs or matches an [`AMQPClass`].
macro_rules! class {
    (connection::$($method:tt)+) => { $crate::method::class!(Connection, connection, $($method)+) };
    (channel::$($method:tt)+) => { $crate::method::class!(Channel, channel, $($method)+) };
    (access::$($method:tt)+) => { $crate::method::class!(Access, access, $($method)+) };
    (exchange::$($method:tt)+) => { $crate::method::class!(Exchange, exchange, $($method)+) };
    (queue::$($method:tt)+) => { $crate::method::class!(Queue, queue, $($method)+) };
    (basic::$($method:tt)+) => { $crate::method::class!(Basic, basic, $($method)+) };
    (tx::$($method:tt)+) => { $crate::method::class!(Tx, tx, $($method)+) };
    (confirm::$($method:tt)+) => { $crate::method::class!(Confirm, confirm, $($method)+) };
    ($class:ident, $module:ident, $method:ident($($inner:tt)+)) => {
        amq_protocol::protocol::AMQPClass::$class(amq_protocol::protocol::$module::AMQPMethod::$method($($inner)+))
    };
    ($class:ident, $module:ident, $method:ident { $($fields:tt)* }) => {
        $crate::method::class!($class, $module, $method(amq_protocol::protocol::$module::$method { $($fields)* }))
    };
}

pub(crate) use class;

pub(crate) fn parse_method(frame: Frame<'_>) -> Result<AMQPClass> {
    let (method_id, _) = frame.split_method()?;
    match parse_class(frame.payload) {
        Ok(([], parsed)) => Ok(parsed),
        _ => Err(build_frame_error(format_args!(
            "method {method_id} is unknown, or its arguments are malformed"
        ))),
    }
}

/// Writes a method frame. `amq-protocol` parses a short string that contains NUL but does not
/// serialize one, so methods that echo a client-supplied name are encoded here.
pub(crate) fn write_method(out: &mut Vec<u8>, channel: u16, method: &AMQPClass) {
    let (name, rest) = match method {
        class!(queue::DeclareOk(ok)) => {
            (&ok.queue, [ok.message_count, ok.consumer_count].map(u32::to_be_bytes).concat())
        }
        class!(basic::ConsumeOk(ok)) => (&ok.consumer_tag, Vec::new()),
        class!(basic::CancelOk(ok)) => (&ok.consumer_tag, Vec::new()),
        class!(basic::Cancel(cancel)) => (&cancel.consumer_tag, vec![cancel.nowait.into()]),
        _ => {
            let payload = gen_class(method)(WriteContext::from(Vec::with_capacity(64)))
                .expect("the method's short strings are at most 255 bytes and contain no NUL");
            return frame::write_frame(out, FrameType::Method, channel, [&payload.write]);
        }
    };
    let id = MethodId(method.get_amqp_class_id(), method.get_amqp_method_id()).to_bytes();
    let name = name.as_str().as_bytes();
    frame::write_frame(out, FrameType::Method, channel, [&id, &[name.len() as u8], name, &rest]);
}

/// Converts a method's `arguments` to the broker's table format.
pub(crate) fn convert_table(arguments: &FieldTable) -> Result<TableBuf> {
    if arguments.inner().is_empty() {
        return Ok(TableBuf::default());
    }
    let encoded = gen_field_table(arguments)(WriteContext::from(Vec::new()));
    let encoded = encoded
        .map_err(|error| build_frame_error(format_args!("a table is malformed: {error}")))?
        .write;
    Ok(Table::parse(&encoded[size_of::<u32>()..])?.into())
}
