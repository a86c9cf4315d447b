//! The handshake, framing and protocol violations.

use amq_protocol::protocol::AMQPClass;
use tokio::io::AsyncReadExt;

use crate::harness::amqp::*;
use crate::harness::raw_amqp::{
    RawAmqpClient, TuneParams, encode_frame, encode_header_frame, encode_method_frame,
    encode_publish_frame, method,
};
use crate::harness::{TestBroker, wait_until, with_timeout};

const NO_PROPERTIES: &[u8] = &[0, 0];

fn build_get(queue: &str) -> AMQPClass {
    method!(Basic, basic::Get { queue: queue.into(), no_ack: true })
}

#[tokio::test]
async fn the_server_reports_its_properties_and_rejects_other_protocol_headers() {
    let broker = TestBroker::start().await;
    let mut raw_client = RawAmqpClient::connect(&broker).await;
    raw_client.write(b"AMQP\0\0\x09\x01").await;
    let (0, method!(Connection, connection::Start { server_properties, .. })) =
        raw_client.read_method().await
    else {
        panic!()
    };
    for (name, value) in [
        ("product", "Trivium"),
        ("version", "4.2.0"),
        ("trivium_version", env!("CARGO_PKG_VERSION")),
    ] {
        assert_eq!(server_properties.inner()[name], value.into_amqp_value());
    }
    for invalid_header in [&b"AMQP\0\x01\0\0"[..], b"GET / HTTP/1.1\r\n\r\n"] {
        let mut raw_client = RawAmqpClient::connect(&broker).await;
        raw_client.write(invalid_header).await;
        assert_eq!(raw_client.read_to_end().await, b"AMQP\0\0\x09\x01");
    }
}

#[tokio::test]
async fn each_sasl_mechanism_accepts_only_valid_credentials() {
    let broker = TestBroker::start().await;
    let amqplain = |password: &str| {
        [b"\x05LOGINS\0\0\0\x05guest\x08PASSWORDS\0\0\0\x05", password.as_bytes()].concat()
    };
    for (mechanism, response) in [
        ("PLAIN", b"\0guest\0guest".to_vec()),
        ("AMQPLAIN", amqplain("guest")),
        ("ANONYMOUS", vec![]),
    ] {
        let tune = method!(
            Connection,
            connection::Tune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 }
        );
        assert_eq!(
            RawAmqpClient::log_in(&broker, mechanism, &response).await.read_method().await,
            (0, tune)
        );
    }
    for (mechanism, response) in [
        ("PLAIN", b"\0guest\0ghost".to_vec()),
        ("PLAIN", b"guest".to_vec()),
        ("AMQPLAIN", amqplain("ghost")),
    ] {
        let (_, code, text, _) =
            RawAmqpClient::log_in(&broker, mechanism, &response).await.read_close().await;
        assert!(code == 403 && text.starts_with("ACCESS_REFUSED - Login was refused"), "{text}");
    }
    let refused =
        RawAmqpClient::request_vhost(&broker, TuneParams::default(), "z").await.read_close().await;
    assert_eq!(refused, (0, 530, "NOT_ALLOWED - vhost z not found".into(), (10, 40)));
}

#[tokio::test]
async fn a_broken_frame_closes_its_own_connection_with_the_right_code() {
    let (broker, unaffected_client) = start_with_queue(table! {}).await;
    let publish = || encode_publish_frame(1, "q");
    let deep = (0..100).fold(Vec::new(), |inner: Vec<u8>, _| {
        [b"\x01kF", &(inner.len() as u32).to_be_bytes()[..], &inner].concat()
    });
    let deep = [&[0x20, 0][..], &(deep.len() as u32).to_be_bytes(), &deep].concat();
    let immediate = method!(
        Basic,
        basic::Publish {
            exchange: "".into(),
            routing_key: "q".into(),
            mandatory: false,
            immediate: true
        }
    );
    for (description, bytes, code) in [
        ("bad frame end", vec![8, 0, 0, 0, 0, 0, 0, 0xAA], 501),
        ("unknown frame type", encode_frame(9, 0, b""), 501),
        ("oversized frame", vec![1, 0, 1, 0xFF, 0xFF, 0xFF, 0xFF], 501),
        ("method cut short", encode_frame(1, 1, &[0, 50, 0, 10, 0]), 501),
        ("unknown method", encode_frame(1, 1, &[0, 99, 0, 99]), 501),
        (
            "properties cut short",
            [publish(), encode_header_frame(1, 0, &[0x80, 0, 9])].concat(),
            501,
        ),
        ("headers too deep", [publish(), encode_header_frame(1, 0, &deep)].concat(), 501),
        (
            "body too long",
            [publish(), encode_header_frame(1, 1, NO_PROPERTIES), encode_frame(3, 1, b"ab")]
                .concat(),
            501,
        ),
        ("a server's method", encode_method_frame(1, method!(Basic, basic::QosOk {})), 503),
        ("channel not open", encode_publish_frame(2, "q"), 504),
        ("channel opened twice", encode_method_frame(1, method!(Channel, channel::Open {})), 504),
        ("header without method", encode_header_frame(1, 0, NO_PROPERTIES), 505),
        ("body without header", [publish(), encode_frame(3, 1, b"a")].concat(), 505),
        ("method within content", [publish(), publish()].concat(), 505),
        ("heartbeat on a channel", encode_frame(8, 1, b""), 505),
        ("immediate", encode_method_frame(1, immediate), 540),
        ("prefetch size", encode_frame(1, 1, &[0, 60, 0, 10, 0, 0, 0, 1, 0, 0, 0]), 540),
        (
            "recover without requeue",
            encode_method_frame(1, method!(Basic, basic::Recover { requeue: false })),
            540,
        ),
        (
            "flow off",
            encode_method_frame(1, method!(Channel, channel::Flow { active: false })),
            540,
        ),
    ] {
        let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
        raw_client.write(&bytes).await;
        let (channel, actual_code, text, _) = raw_client.read_close().await;
        assert_eq!((channel, actual_code), (0, code), "{description}: {text}");
        raw_client.send_method(0, method!(Connection, connection::CloseOk {})).await;
        assert_eq!(raw_client.read_to_end().await, b"", "{description}");
    }
    unaffected_client.publish_to_queue("q", &["unharmed"]).await;
    assert_eq!(unaffected_client.drain_queue("q").await, ["unharmed"]);
}

#[tokio::test]
async fn frames_after_a_channel_error_are_ignored_and_the_connection_stays_open() {
    let broker = TestBroker::start().await;
    let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
    raw_client
        .write(
            &[
                encode_publish_frame(1, "q"),
                encode_header_frame(1, 1 << 60, NO_PROPERTIES),
                encode_frame(3, 1, b"a"),
            ]
            .concat(),
        )
        .await;
    raw_client
        .send_method(1, method!(Basic, basic::Ack { delivery_tag: 1, multiple: false }))
        .await;
    let (channel, code, _, method) = raw_client.read_close().await;
    assert_eq!((channel, code, method), (1, 406, (60, 40)));
    raw_client.send_method(1, method!(Channel, channel::CloseOk {})).await;
    raw_client.open_channel(1).await;
}

#[tokio::test]
async fn negotiated_limits_are_enforced() {
    let broker = TestBroker::start().await;
    for frame_max in [0, 4095, 1 << 20] {
        assert_eq!(
            RawAmqpClient::request_vhost(
                &broker,
                TuneParams { frame_max, ..TuneParams::default() },
                "/"
            )
            .await
            .read_close()
            .await
            .1,
            530
        );
    }
    let mut raw_client =
        RawAmqpClient::open(&broker, TuneParams { channel_max: 2, ..TuneParams::default() }).await;
    raw_client.open_channel(60_000).await;
    raw_client.send_method(3, method!(Channel, channel::Open {})).await;
    assert_eq!(raw_client.read_close().await.1, 530);
}

#[tokio::test]
async fn a_large_body_round_trips_in_minimum_size_frames_interleaved_with_another_channel() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let mut raw_client =
        RawAmqpClient::open(&broker, TuneParams { frame_max: 4096, ..TuneParams::default() }).await;
    raw_client.open_channel(2).await;
    let body: Vec<_> = (0..100_000u32).map(|index| index as u8).collect();
    raw_client
        .write(
            &[encode_publish_frame(1, "q"), encode_header_frame(1, 100_000, NO_PROPERTIES)]
                .concat(),
        )
        .await;
    for chunk in body.chunks(4088) {
        raw_client
            .write(
                &[
                    encode_frame(3, 1, chunk),
                    encode_publish_frame(2, "nowhere"),
                    encode_header_frame(2, 0, NO_PROPERTIES),
                ]
                .concat(),
            )
            .await;
    }
    raw_client.send_method(1, build_get("q")).await;
    raw_client.read_method().await;
    assert_eq!(raw_client.read_frame().await, encode_header_frame(1, 100_000, NO_PROPERTIES));
    for chunk in body.chunks(4088) {
        assert_eq!(raw_client.read_frame().await, encode_frame(3, 1, chunk));
    }
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

#[tokio::test]
async fn properties_sent_one_byte_at_a_time_round_trip_unchanged() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let fields: [&[u8]; 9] = [
        b"\x01zt\x01\x01yb\xff\x01xB\xff",
        b"\x01ws\x80\x00\x01vu\x80\x00",
        b"\x01uI\x80\0\0\0\x01ti\x80\0\0\0",
        b"\x01sl\0\0\0\0\0\0\0\x01\x01sL\0\0\0\0\0\0\0\x02",
        b"\x01rf\x7f\xc0\0\x01\x01qd\x3f\xf0\0\0\0\0\0\0",
        b"\x01pD\x02\0\0\x01\0\x01oT\0\0\0\0\0\0\0\x09\x01nV",
        b"\x01\xffS\0\0\0\x01\xfe\x01lx\0\0\0\x01\0",
        b"\x01kA\0\0\0\x03b\x01V",
        b"\x01jF\0\0\0\x03\x01aV",
    ];
    let headers = fields.concat();
    let properties =
        [&[0x24, 0][..], &(headers.len() as u32).to_be_bytes(), &headers, b"\x03\xff\0\xfe"]
            .concat();
    let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
    for byte in [encode_publish_frame(1, "q"), encode_header_frame(1, 0, &properties)].concat() {
        raw_client.write(&[byte]).await;
        tokio::task::yield_now().await;
    }
    wait_until("the message", async || amqp.get_ready_count("q").await == Some(1)).await;
    raw_client.send_method(1, build_get("q")).await;
    raw_client.read_method().await;
    assert_eq!(raw_client.read_frame().await, encode_header_frame(1, 0, &properties));
}

#[tokio::test]
async fn replies_keep_their_order_when_some_wait_for_the_disk() {
    let broker = TestBroker::start().await;
    let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
    let declare = |name: &str, durable| {
        let (passive, exclusive, auto_delete, nowait) = Default::default();
        method!(
            Queue,
            queue::Declare {
                queue: name.into(),
                durable,
                passive,
                exclusive,
                auto_delete,
                nowait,
                arguments: table! {}
            }
        )
    };
    let requests = [
        declare("a", true),
        declare("b", false),
        build_get("a"),
        declare("c", true),
        build_get("c"),
    ];
    raw_client.write(&requests.map(|request| encode_method_frame(1, request)).concat()).await;
    let declared = |name: &str| {
        method!(Queue, queue::DeclareOk { queue: name.into(), message_count: 0, consumer_count: 0 })
    };
    let empty = || method!(Basic, basic::GetEmpty {});
    for reply in [declared("a"), declared("b"), empty(), declared("c"), empty()] {
        assert_eq!(raw_client.read_method().await, (1, reply));
    }
}

#[tokio::test]
async fn a_silent_client_is_sent_heartbeats_and_then_dropped() {
    let broker = TestBroker::start().await;
    let received =
        RawAmqpClient::open(&broker, TuneParams { heartbeat: 1, ..TuneParams::default() })
            .await
            .read_to_end()
            .await;
    assert!(
        !received.is_empty() && received.chunks(8).all(|chunk| chunk == encode_frame(8, 0, b""))
    );
}

#[tokio::test]
async fn an_alarm_blocks_publishers_but_not_consumers() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["before"]).await;
    drop(amqp);
    let broker =
        broker.restart_with(|config| config.settings.disk_free_limit_bytes = Some(u64::MAX)).await;
    broker.server.broker().poll_disk_alarm();
    let mut publisher = RawAmqpClient::open(&broker, TuneParams::default()).await;
    publisher
        .write(&[encode_publish_frame(1, "q"), encode_header_frame(1, 0, NO_PROPERTIES)].concat())
        .await;
    assert_eq!(
        publisher.read_method().await,
        (0, method!(Connection, connection::Blocked { reason: "low on disk".into() }))
    );
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["before"]);
}

#[tokio::test]
async fn incomplete_messages_cannot_fill_the_memory() {
    let broker = TestBroker::start().await;
    let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
    for channel in 2..20u16 {
        raw_client.open_channel(channel).await;
        raw_client
            .write(
                &[
                    encode_publish_frame(channel, "q"),
                    encode_header_frame(channel, 16 << 20, NO_PROPERTIES),
                ]
                .concat(),
            )
            .await;
        raw_client.write(&encode_frame(3, channel, &[0; 128_000]).repeat(131)).await;
    }
    assert_eq!(raw_client.read_close().await.1, 506);
}

#[tokio::test]
async fn a_client_that_stops_reading_get_responses_hits_the_heartbeat_timeout() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let large = "x".repeat(8 << 20);
    amqp.publish_to_queue("q", &[large.as_str(); 4]).await;
    let mut frozen =
        RawAmqpClient::open(&broker, TuneParams { heartbeat: 1, ..TuneParams::default() }).await;
    frozen
        .write(
            &encode_method_frame(
                1,
                method!(Basic, basic::Get { queue: "q".into(), no_ack: false }),
            )
            .repeat(4),
        )
        .await;
    wait_until("the gets", async || amqp.get_ready_count("q").await < Some(4)).await;
    wait_until("the requeue", async || amqp.get_ready_count("q").await == Some(4)).await;
}

#[tokio::test]
async fn heartbeats_keep_a_slow_reader_with_a_pending_get_connected() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let large = "x".repeat(8 << 20);
    amqp.publish_to_queue("q", &[large.as_str(); 4]).await;
    let mut slow =
        RawAmqpClient::open(&broker, TuneParams { heartbeat: 1, ..TuneParams::default() }).await;
    slow.write(
        &encode_method_frame(1, method!(Basic, basic::Get { queue: "q".into(), no_ack: false }))
            .repeat(4),
    )
    .await;
    // `slow` sends a heartbeat whenever the idle client receives one, until the idle client is
    // disconnected.
    let mut silent =
        RawAmqpClient::open(&broker, TuneParams { heartbeat: 2, ..TuneParams::default() }).await;
    while with_timeout("a heartbeat", silent.0.read(&mut [0; 8])).await.unwrap() > 0 {
        slow.write(&encode_frame(8, 0, b"")).await;
    }
    assert!(amqp.get_ready_count("q").await < Some(4));
}

#[tokio::test]
async fn a_name_with_a_nul_round_trips_and_is_escaped_in_errors() {
    let broker = TestBroker::start().await;
    let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
    let exchanges: [(&[u8], &[u8]); 5] = [
        (b"\0\x32\0\x0a\0\0\x02q\0\0\0\0\0\0", b"\0\x32\0\x0b\x02q\0\0\0\0\0\0\0\0\0"),
        (b"\0\x3c\0\x14\0\0\x02q\0\x02t\0\0\0\0\0\0", b"\0\x3c\0\x15\x02t\0"),
        (b"\0\x3c\0\x1e\x02t\0\0", b"\0\x3c\0\x1f\x02t\0"),
        (b"\0\x32\0\x28\0\0\x02q\0\0", b"\0\x32\0\x29\0\0\0\0"),
        (b"\0\x3c\0\x46\0\0\x02q\0\0", b""),
    ];
    for (request, reply) in exchanges {
        raw_client.write(&encode_frame(1, 1, request)).await;
        if !reply.is_empty() {
            assert_eq!(raw_client.read_frame().await, encode_frame(1, 1, reply));
        }
    }
    assert_eq!(raw_client.read_close().await.2, r"NOT_FOUND - no queue 'q\0' in vhost '/'");

    let mut unauthenticated = RawAmqpClient::connect(&broker).await;
    unauthenticated.write(b"AMQP\0\0\x09\x01").await;
    unauthenticated.read_frame().await;
    unauthenticated.write(&encode_frame(1, 0, b"\0\x0a\0\x0b\0\0\0\0\x01\0\0\0\0\0\0")).await;
    assert!(unauthenticated.read_close().await.2.ends_with(r"mechanism '\0'"));
}
