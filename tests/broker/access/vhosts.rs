//! Isolation between vhosts.

use super::*;
use crate::harness::amqp::{expect_amqp_error, persistent_properties, table};
use crate::harness::mqtt::{build_publish, build_retained, options_with_qos, persistent_session};

fn add_vhost(broker: &TestBroker, vhost: &str, user: &str) {
    get_admin(broker).add_vhost(vhost).unwrap();
    set_permissions(broker, vhost, user, ALLOW_ALL);
}

#[tokio::test]
async fn vhosts_are_isolated() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    add_vhost(&broker, "v", "u");
    let default_amqp = connect_amqp(&broker, "u").await;
    default_amqp.declare_bound_queue("q", "amq.topic", "#").await;
    let mut default_mqtt = connect_mqtt(&broker, "u", persistent_session("d")).await;
    let mut other_vhost_mqtt = connect_mqtt(&broker, "v:u", persistent_session("d")).await;
    assert!(!other_vhost_mqtt.connack.session_present);
    other_vhost_mqtt.publish(build_retained("t", "away", AtLeastOnce)).await;
    default_mqtt.subscribe("#", options_with_qos(AtLeastOnce), 0).await;
    assert!(!default_mqtt.has_delivery().await);
    assert_eq!(default_amqp.get_ready_count("q").await, Some(0));
    assert_eq!(
        AmqpClient::log_in(&broker, "u", PASSWORD, "v").await.unwrap().get_ready_count("q").await,
        None
    );

    let expected = "NOT_ALLOWED - access to vhost 'v' refused for user 'guest'".to_owned();
    assert_eq!(
        expect_amqp_error(AmqpClient::log_in(&broker, "guest", "guest", "v").await),
        (530, expected)
    );
    let unauthorized_client =
        MqttClient::connect(&broker, with_credentials("v:guest", "guest", clean_session(""))).await;
    assert_eq!(unauthorized_client.connack.reason_code as u8, NOT_AUTHORIZED);
    let refused = StompClient::open(&broker, Listener::Stomp).await.send_connect("host:v").await;
    assert_eq!(&refused["message"], "Bad CONNECT");
}

#[tokio::test]
async fn a_recreated_vhost_inherits_no_state() {
    for restarts in [false, true] {
        let mut broker = TestBroker::with_manual_clock().await;
        add_user(&broker, "u");
        add_vhost(&broker, "v", "u");
        let mut offline =
            connect_mqtt(&broker, "v:u", with_will("gone", 60, persistent_session("offline")))
                .await;
        offline.subscribe("$share/g/t", options_with_qos(AtLeastOnce), 0).await;
        offline.drop_connection().await;
        let mut online = connect_mqtt(&broker, "v:u", persistent_session("online")).await;
        online.subscribe("t", options_with_qos(AtLeastOnce), 0).await;

        get_admin(&broker).delete_vhost("v").unwrap();
        assert_eq!(online.read_disconnect_reason().await, ADMINISTRATIVE_ACTION);
        get_admin(&broker).add_vhost("v").unwrap();
        if restarts {
            broker = broker.restart().await;
        }
        assert_eq!(get_admin(&broker).permissions(Some("v"), None).unwrap(), []);
        set_permissions(&broker, "v", "u", ALLOW_ALL);
        let observer = AmqpClient::log_in(&broker, "u", PASSWORD, "v").await.unwrap();
        observer.declare_bound_queue("wills", "amq.topic", "gone").await;
        broker.advance_clock(61_000);
        assert_eq!(observer.get_ready_count("wills").await, Some(0));
        for client_id in ["offline", "online"] {
            let mut device = connect_mqtt(&broker, "v:u", persistent_session(client_id)).await;
            assert!(!device.connack.session_present);
            assert_eq!(device.publish(build_publish("t", "", AtLeastOnce)).await, 0x10);
        }
    }
}

#[tokio::test]
async fn only_an_impersonator_publishes_in_another_users_name() {
    let broker = TestBroker::start().await;
    add_user(&broker, "u");
    let client = connect_amqp(&broker, "u").await;
    client.declare_queue("q", table! {}).await;
    let forged = || persistent_properties().with_user_id("other".into());
    assert_eq!(client.publish_expecting_error("", forged()).await.0, 406);
    get_admin(&broker).put_user("u", NewPassword::Keep, Some(vec!["impersonator".into()])).unwrap();
    assert!(client.publish("", "q", "", forged()).await.is_ack());
}
