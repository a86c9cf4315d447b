//! The order of replies that wait for a sync, and the end of a connection after `close-ok`.

use amq_protocol::protocol::AMQPClass;
use tokio::io::AsyncWriteExt;

use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::raw_amqp::{
    RawAmqpClient, TuneParams, encode_frame, encode_header_frame, encode_method_frame,
    encode_publish_frame, method,
};
use crate::harness::tls::CertificateAuthority;
use crate::harness::{HasListeners, TestBroker, wait_until, with_timeout};

/// A sync can finish before the broker handles the next frame, so each case is repeated.
const REPEAT_COUNT: usize = 10;

fn build_declare(queue: &str, passive: bool) -> Vec<u8> {
    let (exclusive, auto_delete, nowait, arguments) = Default::default();
    let (queue, durable) = (queue.into(), true);
    let declare = method!(
        Queue,
        queue::Declare { queue, passive, durable, exclusive, auto_delete, nowait, arguments }
    );
    encode_method_frame(1, declare)
}

fn build_connection_close() -> Vec<u8> {
    let (reply_code, reply_text, class_id, method_id) = (200, "OK".into(), 0, 0);
    let close =
        method!(Connection, connection::Close { reply_code, reply_text, class_id, method_id });
    encode_method_frame(0, close)
}

fn build_channel_close() -> Vec<u8> {
    let (reply_code, reply_text, class_id, method_id) = (200, "OK".into(), 0, 0);
    let close = method!(Channel, channel::Close { reply_code, reply_text, class_id, method_id });
    encode_method_frame(1, close)
}

/// Asserts the class id and the method id of each of the next frames.
async fn assert_methods(raw_client: &mut RawAmqpClient, expected: &[(u16, u16)]) {
    for &ids in expected {
        let (_, method): (_, AMQPClass) = raw_client.read_method().await;
        assert_eq!((method.get_amqp_class_id(), method.get_amqp_method_id()), ids, "{method:?}");
    }
}

const CONNECTION_CLOSE: (u16, u16) = (10, 50);
const CONNECTION_CLOSE_OK: (u16, u16) = (10, 51);
const CHANNEL_CLOSE: (u16, u16) = (20, 40);
const CHANNEL_CLOSE_OK: (u16, u16) = (20, 41);
const DECLARE_OK: (u16, u16) = (50, 11);
const DELETE_OK: (u16, u16) = (50, 41);
const CANCEL: (u16, u16) = (60, 30);
const DELIVER: (u16, u16) = (60, 60);
const TX_SELECT_OK: (u16, u16) = (90, 11);
const TX_COMMIT_OK: (u16, u16) = (90, 21);

async fn assert_delete_ok_precedes_cancel(broker: &impl HasListeners) {
    let mut raw_client = RawAmqpClient::open(broker, TuneParams::default()).await;
    for index in 0..REPEAT_COUNT {
        let queue = format!("q{index}");
        raw_client.write(&build_declare(&queue, false)).await;
        assert_methods(&mut raw_client, &[DECLARE_OK]).await;
        raw_client.consume(&queue).await;
        let (queue, if_unused, if_empty, nowait) = (queue.into(), false, false, false);
        raw_client
            .send_method(1, method!(Queue, queue::Delete { queue, if_unused, if_empty, nowait }))
            .await;
        assert_methods(&mut raw_client, &[DELETE_OK, CANCEL]).await;
    }
}

/// Sends a durable declaration and a persistent transaction, and in the same write each kind of
/// frame that closes their channel.
async fn assert_replies_precede_close(broker: &impl HasListeners) {
    let channel_error = || build_declare("missing", true);
    let connection_error = || encode_method_frame(1, method!(Channel, channel::Open {}));
    let cases: [(_, &[_]); 7] = [
        (build_channel_close(), &[CHANNEL_CLOSE_OK]),
        (build_connection_close(), &[CONNECTION_CLOSE_OK]),
        (channel_error(), &[CHANNEL_CLOSE]),
        (connection_error(), &[CONNECTION_CLOSE]),
        ([channel_error(), build_channel_close()].concat(), &[CHANNEL_CLOSE, CHANNEL_CLOSE_OK]),
        (
            [channel_error(), build_connection_close()].concat(),
            &[CHANNEL_CLOSE, CONNECTION_CLOSE_OK],
        ),
        (
            [connection_error(), build_connection_close()].concat(),
            &[CONNECTION_CLOSE, CONNECTION_CLOSE_OK],
        ),
    ];
    for (index, (last_frames, expected)) in cases.iter().cycle().take(3 * cases.len()).enumerate() {
        let mut raw_client = RawAmqpClient::open(broker, TuneParams::default()).await;
        let queue = format!("q{index}");
        let frames = [
            build_declare(&queue, false),
            encode_method_frame(1, method!(Tx, tx::Select {})),
            encode_publish_frame(1, &queue),
            encode_header_frame(1, 0, &[0x10, 0, 2]),
            encode_method_frame(1, method!(Tx, tx::Commit {})),
            last_frames.clone(),
        ];
        raw_client.write(&frames.concat()).await;
        assert_methods(&mut raw_client, &[DECLARE_OK, TX_SELECT_OK, TX_COMMIT_OK]).await;
        assert_methods(&mut raw_client, expected).await;
    }
}

#[tokio::test]
async fn delete_ok_precedes_the_consumer_cancel() {
    assert_delete_ok_precedes_cancel(&TestBroker::start().await).await;
}

#[tokio::test]
async fn replies_that_wait_for_a_sync_precede_every_kind_of_close() {
    assert_replies_precede_close(&TestBroker::start().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_keep_their_order_in_a_cluster() {
    let cluster = TestCluster::start(3).await;
    assert_delete_ok_precedes_cancel(&cluster[1]).await;
    assert_replies_precede_close(&cluster[2]).await;
}

#[tokio::test]
async fn the_socket_stays_open_after_close_ok_until_the_client_closes_it() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let tunnel = authority.build_client(None).open_tunnel(&broker).await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["unacknowledged"]).await;
    let terms = TuneParams::default;
    for mut raw_client in
        [RawAmqpClient::open(&broker, terms()).await, RawAmqpClient::open(&tunnel, terms()).await]
    {
        raw_client
            .send_method(1, method!(Basic, basic::Get { queue: "q".into(), no_ack: false }))
            .await;
        for _ in ["get-ok", "header", "body"] {
            raw_client.read_frame().await;
        }
        // RabbitMQ also answers a repeated close, which shows that the socket is still open.
        for _ in 0..2 {
            raw_client.write(&build_connection_close()).await;
            assert_methods(&mut raw_client, &[CONNECTION_CLOSE_OK]).await;
            assert_eq!(amqp.get_ready_count("q").await, Some(1));
        }
        raw_client.0.shutdown().await.unwrap();
        assert_eq!(raw_client.read_to_end().await, b"");
    }
}

#[tokio::test]
async fn a_client_that_keeps_its_socket_after_close_ok_is_disconnected() {
    let broker = TestBroker::start().await;
    let mut raw_clients = Vec::new();
    for heartbeat in [1, 0] {
        let mut raw_client =
            RawAmqpClient::open(&broker, TuneParams { heartbeat, ..TuneParams::default() }).await;
        raw_client.write(&build_connection_close()).await;
        let heartbeat_frame = encode_frame(8, 0, b"");
        wait_until("close-ok", async || raw_client.read_frame().await != heartbeat_frame).await;
        raw_clients.push(raw_client);
    }
    assert_eq!(raw_clients.remove(0).read_to_end().await, b"");
    // The timeout without heartbeats is 30 s, and must not delay a shutdown.
    let start = std::time::Instant::now();
    with_timeout("the shutdown", broker.server.stop()).await.unwrap();
    assert!(start.elapsed().as_secs() < 15);
    assert_eq!(raw_clients.remove(0).read_to_end().await, b"");
}

#[tokio::test]
async fn a_slow_reader_gets_close_ok_after_its_backlog() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let large = "x".repeat(8 << 20);
    amqp.publish_to_queue("q", &[large.as_str(); 2]).await;
    let mut slow = RawAmqpClient::open(&broker, TuneParams::default()).await;
    slow.consume("q").await;
    assert_methods(&mut slow, &[DELIVER]).await;
    slow.write(&build_connection_close()).await;
    wait_until("the requeue", async || amqp.get_ready_count("q").await == Some(2)).await;
    // `slow` reads nothing during the 5 s that it takes this idle client to be disconnected.
    RawAmqpClient::open(&broker, TuneParams { heartbeat: 2, ..TuneParams::default() })
        .await
        .read_to_end()
        .await;
    slow.0.shutdown().await.unwrap();
    let backlog = slow.read_to_end().await;
    assert!(backlog.len() > large.len());
    assert!(
        backlog.ends_with(&encode_method_frame(0, method!(Connection, connection::CloseOk {})))
    );
}
