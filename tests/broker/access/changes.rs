//! The effect of changing a user on its open connections.

use futures_util::StreamExt;
use trivium::broker::Protocol;

use super::*;
use crate::harness::amqp::{
    expect_amqp_error, get_body_text, persistent_properties, receive_delivery, table,
};
use crate::harness::mqtt::{Packet, options_with_qos};
use crate::harness::raw_amqp::{RawAmqpClient, TuneParams};
use crate::harness::{wait_until, with_timeout};

#[tokio::test]
async fn permission_change_applies_to_the_next_operation() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    let client = connect_amqp(&broker, "u").await;
    assert!(!client.publish("amq.topic", "q", "", persistent_properties()).await.is_nack());

    set_topic_permissions(&broker, "u", ["^other$", ""]);
    let expected = "ACCESS_REFUSED - write access to topic 'q' in exchange 'amq.topic' in vhost '/' \
        refused for user 'u'";
    assert_eq!(
        client.publish_expecting_error("amq.topic", persistent_properties()).await,
        (403, expected.into())
    );
    assert!(!client.publish("amq.direct", "q", "", persistent_properties()).await.is_nack());

    set_permissions(&broker, "/", "u", ["", r"^(?!amq\.default$)", ""]);
    let expected =
        "ACCESS_REFUSED - write access to exchange 'amq.default' in vhost '/' refused for user 'u'";
    assert_eq!(
        client.publish_expecting_error("", persistent_properties()).await,
        (403, expected.into())
    );

    get_admin(&broker).clear_topic_permissions("/", "u", None).unwrap();
    assert!(!client.publish("amq.topic", "q", "", persistent_properties()).await.is_nack());
}

#[tokio::test]
async fn revoking_read_permission_stops_deliveries() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    let owner = AmqpClient::connect(&broker).await;
    for queue in ["lost", "kept"] {
        owner.declare_queue(queue, table! {}).await;
    }
    let client = connect_amqp(&broker, "u").await;
    let other_channel = client.open_channel().await;
    let (mut revoked, mut permitted) =
        (client.consume("lost", 0).await, other_channel.consume("kept", 0).await);
    let mut stomp = connect_stomp(&broker, "u").await;
    stomp.subscribe("/amq/queue/lost", "").await;

    set_permissions(&broker, "/", "u", ["", "", "^kept$"]);
    owner.publish_to_queue("lost", &["1", "2"]).await;
    owner.publish_to_queue("kept", &["3"]).await;
    assert_eq!(
        expect_amqp_error(with_timeout("the channel error", revoked.next()).await.unwrap()).0,
        403
    );
    assert_eq!(&stomp.read_frame().await["message"], "access_refused");
    assert_eq!(get_body_text(&receive_delivery(&mut permitted).await), "3");
    assert_eq!(owner.drain_queue("lost").await, ["1", "2"]);
}

#[tokio::test]
async fn revoking_a_topic_disconnects_its_subscribers() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    let owner = AmqpClient::connect(&broker).await;
    let [revoked, permitted] =
        ["lost", "kept"].map(|id| with_credentials("u", PASSWORD, clean_session(id)));
    let mut revoked =
        MqttClient::connect_and_subscribe(&broker, revoked, "lost", AtLeastOnce).await;
    let mut permitted =
        MqttClient::connect_and_subscribe(&broker, permitted, "kept", AtLeastOnce).await;
    let mut stomp = connect_stomp(&broker, "u").await;
    stomp.subscribe("/topic/lost", "").await;

    set_topic_permissions(&broker, "u", ["", "^kept$"]);
    for key in ["lost", "kept"] {
        owner.publish("amq.topic", key, "", persistent_properties()).await;
    }
    let Some(Packet::Disconnect(disconnect)) = revoked.read_packet().await else {
        panic!("no DISCONNECT")
    };
    assert_eq!(disconnect.reason_code as u8, NOT_AUTHORIZED);
    assert_eq!(&stomp.read_frame().await["message"], "access_refused");
    assert_eq!(permitted.receive().await.topic, "kept");
}

#[tokio::test]
async fn deleting_a_user_or_its_permissions_closes_connections_with_the_reason() {
    let changes: [(fn(Admin), _); 2] = [
        (|admin| admin.delete_user("guest").unwrap(), "user 'guest' is deleted"),
        (
            |admin| admin.clear_permissions("/", "guest").unwrap(),
            "access to vhost '/' refused for user 'guest'",
        ),
    ];
    for (change, reason) in changes {
        let broker = start_without_login_delay(|_| ()).await;
        add_user(&broker, "bystander");
        let mut unaffected_client = connect_mqtt(&broker, "bystander", clean_session("")).await;
        let mut amqp = RawAmqpClient::open(&broker, TuneParams::default()).await;
        let mut mqtt = MqttClient::connect_anonymous(&broker).await;
        let stomp = StompClient::connect(&broker, Listener::Stomp).await;

        change(get_admin(&broker));
        let (_, code, text, _) = amqp.read_close().await;
        assert_eq!((code, text), (320, format!("CONNECTION_FORCED - {reason}")));
        let Packet::Disconnect(disconnect) = mqtt.read_response().await else {
            panic!("no DISCONNECT")
        };
        assert_eq!(disconnect.reason_code as u8, ADMINISTRATIVE_ACTION);
        assert_eq!(disconnect.reason_string.as_deref(), Some(reason));
        assert_eq!(stomp.read_error().await.text().trim_end(), reason);
        unaffected_client.ping().await;
        assert!(!can_log_in(&broker.restart().await, "guest", "guest").await);
    }
}

#[tokio::test]
async fn a_users_connections_and_channels_are_limited() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    get_admin(&broker)
        .limit_user("u", |limits| {
            (limits.max_connections, limits.max_channels) = (Some(2), Some(2))
        })
        .unwrap();
    let broker = broker.restart().await;
    let (first, second) =
        (connect_amqp(&broker, "u").await, connect_mqtt(&broker, "u", clean_session("")).await);
    assert!(!can_log_in(&broker, "u", PASSWORD).await);
    assert!(can_log_in(&broker, "guest", "guest").await);
    second.disconnect().await;
    wait_until("a free connection slot", async || {
        try_connect_stomp(&broker, "u", PASSWORD).await.is_some()
    })
    .await;

    first.open_channel().await.close(200, "OK".into()).await.unwrap();
    let _last = first.open_channel().await;
    let (code, text) = expect_amqp_error(first.connection.create_channel().await);
    assert!(code == 530 && text.ends_with("maximum allowed user limit of (2)"), "{text}");
}

#[tokio::test]
async fn admin_lists_connections_of_all_protocols() {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.basic_qos(7, Default::default()).await.unwrap();
    let mut mqtt = MqttClient::connect_anonymous(&broker).await;
    mqtt.subscribe("a", options_with_qos(AtLeastOnce), 0).await;
    let _stomp = StompClient::connect_with_version(&broker, Listener::Stomp, "1.1").await;

    let mut connections = get_admin(&broker).connections(None).unwrap();
    connections.sort_by_key(|connection| connection.protocol());
    let protocols = Vec::from_iter(connections.iter().map(|connection| connection.protocol()));
    let expected =
        [(Protocol::Amqp, [0, 9, 1]), (Protocol::Mqtt, [5, 0, 0]), (Protocol::Stomp, [1, 1, 0])];
    assert_eq!(protocols, expected);
    let details = connections[0].details();
    assert_eq!(details.as_table().get("auth_mechanism"), Some("PLAIN".into()));
    let properties = details.as_table().get("client_properties").unwrap().as_table().unwrap();
    assert_eq!(properties.get("product"), Some("lapin".into()));
    let channel = connections[0].channels()[0].settings;
    assert_eq!((channel.number, channel.prefetch, channel.is_confirming), (1, 7, true));
    assert_eq!(connections[1].client_id(), mqtt.connack.assigned_client_id.as_deref());
}
