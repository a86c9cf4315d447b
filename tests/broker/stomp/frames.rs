use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::stomp::StompClient;

on_every_transport!(
    frames_may_be_split_or_joined_anywhere,
    large_and_many_messages_arrive_in_order,
    a_bad_frame_ends_only_its_connection,
    frame_size_is_limited_before_login,
    an_invalid_frame_gets_a_specific_error,
);

async fn frames_may_be_split_or_joined_anywhere(transport: Listener) {
    let broker = TestBroker::start().await;
    let stream = b"CONNECT\r\naccept-version:1.2\r\n\r\n\0\r\n\n\
        SUBSCRIBE\nid:1\ndestination:/topic/t\n\n\0\0\
        SEND\r\ndestination:/topic/t\r\ncontent-length:4\r\n\r\n\0\xff\n\n\0\
        SEND\ndestination:/topic/t\ndestination:/topic/ignored\n\ntext\0";
    for step in [1, 7, stream.len()] {
        let mut client = StompClient::open(&broker, transport).await;
        for chunk in stream.chunks(step) {
            client.write(chunk).await;
        }
        assert_eq!(client.read_frame().await.command, "CONNECTED");
        assert_eq!(client.read_message().await.body, b"\0\xff\n\n");
        assert_eq!(client.read_message().await.body, b"text");
    }
}

async fn large_and_many_messages_arrive_in_order(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut consumer = StompClient::connect(&broker, transport).await;
    consumer.subscribe("/queue/q", "").await;
    let bodies: Vec<_> = (0..5000)
        .map(|number| number.to_string().repeat(if number % 1000 == 1 { 300_000 } else { 1 }))
        .collect();
    let frames = bodies.iter().map(|body| format!("SEND\ndestination:/queue/q\n\n{body}\0"));
    let mut producer = StompClient::connect(&broker, transport).await;
    producer.write(frames.collect::<String>()).await;
    for body in bodies {
        assert!(consumer.read_message().await.text() == body);
    }
}

async fn a_bad_frame_ends_only_its_connection(transport: Listener) {
    let broker = TestBroker::start_with(|config| config.settings.max_message_bytes = 100).await;
    let mut unaffected_client = StompClient::connect(&broker, transport).await;
    let send = |rest: &[u8]| [b"SEND\ndestination:q\n", rest].concat();
    for (bytes, title) in [
        (b"FROB\n\n\0".to_vec(), "Bad command"),
        (b"CONNECT\n\n\0".to_vec(), "Illegal command"),
        (send(b"no colon\n\n\0"), "Malformed frame"),
        (send(b"a:\0\n\n\0"), "Malformed frame"),
        (send(b"a:\xff\n\n\0"), "Malformed frame"),
        (send(b"a:\\t\n\n\0"), "Invalid header"),
        (send(b"content-length:1\n\nab\0"), "Malformed frame"),
        (send(b"content-length:-1\n\n"), "Invalid header"),
        (send(b"content-length:99999999999999999999\n\n"), "Invalid header"),
        // These frames are incomplete: each is rejected as soon as it is known to exceed the limit.
        (send(b"content-length:101\n\n"), "Frame too large"),
        (send(&[&b"\n"[..], &[b'x'; 101]].concat()), "Frame too large"),
        (send(&[b'x'; 128 << 10]), "Frame too large"),
        (send(&[&b"a:b\n".repeat(4096)[..], b"\n"].concat()), "Frame too large"),
    ] {
        let mut client = StompClient::connect(&broker, transport).await;
        client.write(&bytes).await;
        assert_eq!(&client.read_error().await["message"], title, "{}", bytes.escape_ascii());
    }
    unaffected_client.send("q", &"x".repeat(100)).await;
}

async fn frame_size_is_limited_before_login(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::open(&broker, transport).await;
    client.write(format!("CONNECT\nlogin:{}", "x".repeat(16 << 10))).await;
    assert_eq!(&client.read_error().await["message"], "Frame too large");
}

async fn an_invalid_frame_gets_a_specific_error(transport: Listener) {
    let broker = TestBroker::start().await;
    let long_id = format!("SEND\ndestination:q\ncorrelation-id:{}", "x".repeat(256));
    for (head, title) in [
        ("SEND", "Missing destination"),
        ("SEND\ndestination:/elsewhere/q", "Unknown destination"),
        ("SEND\ndestination:/queue/a/b", "Invalid destination"),
        ("SEND\ndestination:/topic/", "Invalid destination"),
        ("SEND\ndestination:/exchange//key", "Invalid destination"),
        ("SEND\ndestination:/exchange/missing", "not_found"),
        ("SEND\ndestination:/queue/amq.mine", "access_refused"),
        ("SEND\ndestination:q\nmessage-id:1", "Invalid header"),
        ("SEND\ndestination:q\npriority:256", "Invalid header"),
        ("SEND\ndestination:q\npersistent:yes", "Invalid header"),
        ("SEND\ndestination:q\nexpiration:soon", "precondition_failed"),
        ("SEND\ndestination:q\nuser-id:admin", "precondition_failed"),
        ("SEND\ndestination:q\ntransaction:t", "Bad transaction"),
        (&long_id, "Invalid header"),
        ("SUBSCRIBE\ndestination:/temp-queue/a", "Invalid destination"),
        ("SUBSCRIBE\ndestination:/amq/queue/missing", "not_found"),
        ("SUBSCRIBE\ndestination:/topic/t\ndurable:true", "Missing Header"),
        ("SUBSCRIBE\ndestination:q\nack:never", "Invalid header"),
        ("SUBSCRIBE\ndestination:new\nx-max-length:many", "precondition_failed"),
        ("UNSUBSCRIBE", "Missing destination or id"),
        ("UNSUBSCRIBE\nid:1", "No subscription found"),
        ("ACK", "Missing header"),
        ("NACK\nid:T_1@@session-other@@1", "Invalid header"),
        ("BEGIN", "Missing transaction"),
        ("COMMIT\ntransaction:t", "Bad transaction"),
    ] {
        let error = StompClient::connect(&broker, transport).await.send_expecting_error(head).await;
        assert_eq!(&error["message"], title, "{head}");
        assert!(!error.body.is_empty());
    }
}
