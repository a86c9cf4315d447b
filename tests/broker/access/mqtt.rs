//! MQTT authorization: patterns with variables, sessions and wills.

use super::*;
use crate::harness::amqp::{persistent_properties, table};
use crate::harness::mqtt::{build_publish, options_with_qos, persistent_session, to_packet_id};

#[tokio::test]
async fn a_device_can_access_only_its_own_topics() {
    let broker = TestBroker::start().await;
    add_user(&broker, "fleet");
    let own_pattern = r"^{username}\.{client_id}\.";
    set_topic_permissions(&broker, "fleet", [own_pattern, own_pattern]);
    for (client_id, filter, expected) in [
        ("d1", "fleet/d1/#", 1),
        ("d1", "fleet/d2/#", NOT_AUTHORIZED),
        ("d1", "fleet/+/temp", NOT_AUTHORIZED),
        ("d1", "#", NOT_AUTHORIZED),
        ("v1.0", "fleet/v1.0/#", 1),
        ("v1.0", "fleet/v1/0/#", NOT_AUTHORIZED),
        ("d|", "fleet/d2/#", NOT_AUTHORIZED),
        ("*", "fleet/+/temp", NOT_AUTHORIZED),
    ] {
        let mut device = connect_mqtt(&broker, "fleet", clean_session(client_id)).await;
        assert_eq!(
            device.subscribe(filter, options_with_qos(AtLeastOnce), 0).await,
            expected,
            "{client_id} {filter}"
        );
    }
    let mut device = connect_mqtt(&broker, "fleet", clean_session("d3")).await;
    assert!(device.publish(build_publish("fleet/d3/temp", "", AtLeastOnce)).await < 0x80);
    device.send_publish(build_publish("fleet/d1/temp", "", AtLeastOnce), to_packet_id(9)).await;
    assert_eq!(device.read_disconnect_reason().await, NOT_AUTHORIZED);
}

#[tokio::test]
async fn session_takeover_requires_the_permissions_to_create_the_session() {
    let mut broker = TestBroker::start().await;
    for user in ["owner", "other-queues", "other-topics", "deputy"] {
        add_user(&broker, user);
    }
    set_permissions(
        &broker,
        "/",
        "other-queues",
        [r"^amq\.topic$|^mqtt-subscription-{username}"; 3],
    );
    set_topic_permissions(&broker, "other-topics", [".*", "^public$"]);
    let assert_refused = async |broker: &TestBroker| {
        for user in ["other-queues", "other-topics"] {
            for connect in [persistent_session("d"), clean_session("d")] {
                let unauthorized_client = connect_mqtt(broker, user, connect).await;
                assert_eq!(unauthorized_client.connack.reason_code as u8, NOT_AUTHORIZED, "{user}");
            }
        }
    };
    let connect = with_credentials("owner", PASSWORD, persistent_session("d"));
    let mut owner =
        MqttClient::connect_and_subscribe(&broker, connect, "private", AtLeastOnce).await;
    assert_refused(&broker).await;
    owner.ping().await;
    owner.disconnect().await;

    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("private", "kept", AtLeastOnce))
        .await;
    broker = broker.restart().await;
    assert_refused(&broker).await;
    assert_eq!(
        connect_mqtt(&broker, "deputy", persistent_session("d")).await.receive().await.payload,
        "kept"
    );
}

#[tokio::test]
async fn a_resumed_session_drops_subscriptions_that_are_now_forbidden() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    let mut device = connect_mqtt(&broker, "u", persistent_session("d")).await;
    for filter in ["lost", "$share/g/lost", "kept"] {
        device.subscribe(filter, options_with_qos(AtLeastOnce), 0).await;
    }
    device.disconnect().await;
    set_topic_permissions(&broker, "u", ["", "^kept$"]);
    let publisher = AmqpClient::connect(&broker).await;
    for key in ["lost", "kept"] {
        publisher.publish("amq.topic", key, "", persistent_properties()).await;
    }

    let mut device = connect_mqtt(&broker, "u", persistent_session("d")).await;
    assert!(device.connack.session_present);
    assert_eq!(device.receive().await.topic, "kept");
    assert!(
        publisher
            .publish("amq.topic", "lost", "", persistent_properties())
            .await
            .take_message()
            .is_some()
    );
    assert!(!device.has_delivery().await);
}

#[tokio::test]
async fn a_will_is_published_only_if_its_user_still_has_permission() {
    let broker = TestBroker::with_manual_clock().await;
    let observer = AmqpClient::connect(&broker).await;
    observer.declare_queue("wills", table! {}).await;
    observer.bind_queue("wills", "amq.topic", "gone.*", table! {}).await;
    for user in ["allowed", "forbidden", "deleted"] {
        add_user(&broker, user);
        set_topic_permissions(&broker, user, [r"^gone\.{client_id}$", ""]);
        connect_mqtt(
            &broker,
            user,
            with_will(&format!("gone/{user}"), 60, persistent_session(user)),
        )
        .await
        .drop_connection()
        .await;
    }
    get_admin(&broker).delete_user("deleted").unwrap();
    let broker = broker.restart().await;
    set_topic_permissions(&broker, "forbidden", ["", ""]);
    broker.advance_clock(61_000);
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("wills").await, ["allowed"]);
}
