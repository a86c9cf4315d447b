//! Dead-lettering, and the `x-death` history that it adds to a message.

use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};
use trivium::broker::DiscardReason;

use crate::harness::amqp::*;
use crate::harness::{TestBroker, wait_until};

/// Returns `arguments` with dead letters routed to `queue`.
fn add_dead_letter_target(queue: &str, mut arguments: FieldTable) -> FieldTable {
    arguments.insert("x-dead-letter-exchange".into(), "".into_amqp_value());
    arguments.insert("x-dead-letter-routing-key".into(), queue.into_amqp_value());
    arguments
}

/// Starts a broker with the queue `q`, whose dead letters go to the queue `dead`.
async fn start_with_dead_letter_queue(arguments: FieldTable) -> (TestBroker, AmqpClient) {
    let (broker, amqp) = start_with_queue(add_dead_letter_target("dead", arguments)).await;
    amqp.declare_queue("dead", table! {}).await;
    (broker, amqp)
}

fn get_deaths(delivery: &Delivery) -> Vec<&FieldTable> {
    let deaths = get_header(delivery, "x-death").unwrap().as_array().unwrap();
    deaths.as_slice().iter().map(|death| death.as_field_table().unwrap()).collect()
}

/// Formats each `x-death` entry as `queue reason count`.
fn format_deaths(delivery: &Delivery) -> Vec<String> {
    let format_death = |death: &FieldTable| {
        let get_text = |name: &str| death.inner()[name].as_long_string().unwrap().to_string();
        format!(
            "{} {} {}",
            get_text("queue"),
            get_text("reason"),
            death.inner()["count"].as_long_long_int().unwrap()
        )
    };
    get_deaths(delivery).into_iter().map(format_death).collect()
}

#[tokio::test]
async fn a_dead_letter_records_its_queue_and_reason() {
    let (broker, amqp) = start_with_dead_letter_queue(table! {}).await;
    amqp.bind_queue("q", "amq.direct", "key", table! {}).await;
    let properties = persistent_properties()
        .with_expiration("5000".into())
        .with_headers(table! { "mine" => AMQPValue::ShortInt(7) });
    amqp.publish("amq.direct", "key", "a", properties).await;
    requeue(&amqp.get_message("q").await.unwrap()).await;
    reject(&amqp.get_message("q").await.unwrap()).await;

    let dead = amqp.get_message("dead").await.unwrap();
    assert_eq!(
        (dead.exchange.as_str(), dead.routing_key.as_str(), dead.redelivered),
        ("", "dead", false)
    );
    let death = table! {
        "count" => 1, "reason" => "rejected", "queue" => "q", "exchange" => "amq.direct",
        "time" => AMQPValue::Timestamp(broker.server.broker().now().0 / 1000),
        "routing-keys" => AMQPValue::FieldArray(vec!["key".into_amqp_value()].into()),
        "original-expiration" => "5000",
    };
    let headers = table! {
        "mine" => AMQPValue::ShortInt(7),
        "x-death" => AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into()),
        "x-first-death-reason" => "rejected", "x-first-death-queue" => "q", "x-first-death-exchange" => "amq.direct",
        "x-last-death-reason" => "rejected", "x-last-death-queue" => "q", "x-last-death-exchange" => "amq.direct",
    };
    assert_eq!(dead.properties, persistent_properties().with_headers(headers));
    assert_eq!(broker.get_discard_count(DiscardReason::Rejected), 0);
}

#[tokio::test]
async fn overflow_mode_selects_which_message_is_dead_lettered() {
    for (overflow, expected_body) in [("drop-head", "old"), ("reject-publish-dlx", "new")] {
        let (_broker, amqp) =
            start_with_dead_letter_queue(table! { "x-max-length" => 1, "x-overflow" => overflow })
                .await;
        amqp.publish_to_queue("q", &["old"]).await;
        amqp.publish("", "q", "new", persistent_properties()).await;
        let dead = amqp.get_message("dead").await.unwrap();
        assert_eq!(
            (&*get_body_text(&dead), format_deaths(&dead)),
            (expected_body, vec!["q maxlen 1".into()])
        );
    }
}

#[tokio::test]
async fn a_message_over_the_delivery_limit_is_dead_lettered() {
    let (_broker, amqp) = start_with_dead_letter_queue(table! { "x-delivery-limit" => 4 }).await;
    amqp.publish_to_queue("q", &["poison"]).await;
    for count in 0..=4 {
        // Closing the channel counts as a delivery attempt, like a nack.
        let channel = amqp.open_channel().await;
        let delivery = channel.get_message("q").await.unwrap();
        assert_eq!(
            get_header(&delivery, "x-delivery-count").cloned(),
            (count > 0).then(|| count.into_amqp_value())
        );
        if count % 2 == 0 {
            requeue(&delivery).await;
        }
        channel.close(200, "OK".into()).await.unwrap();
    }
    assert_eq!(format_deaths(&amqp.get_message("dead").await.unwrap()), ["q delivery_limit 1"]);
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

#[tokio::test]
async fn a_quorum_queue_has_no_delivery_limit_unless_one_is_set() {
    let (_broker, amqp) = start_with_queue(table! { "x-queue-type" => "quorum" }).await;
    amqp.publish_to_queue("q", &["a"]).await;
    for _ in 0..30 {
        requeue(&amqp.get_message("q").await.unwrap()).await;
    }
    assert_eq!(
        get_header(&amqp.get_message("q").await.unwrap(), "x-delivery-count"),
        Some(&30.into_amqp_value())
    );
}

#[tokio::test]
async fn a_retry_loop_with_a_rejection_in_it_is_no_cycle() {
    let (broker, amqp) = start_with_dead_letter_queue(table! {}).await;
    amqp.declare_queue("work", add_dead_letter_target("wait", table! {})).await;
    amqp.declare_queue("wait", add_dead_letter_target("work", table! { "x-message-ttl" => 100 }))
        .await;
    amqp.publish_to_queue("work", &["again"]).await;
    for _ in 0..5 {
        reject(&amqp.get_message("work").await.unwrap()).await;
        assert_eq!(amqp.get_ready_count("wait").await, Some(1));
        broker.advance_clock(101);
    }
    let delivery = amqp.get_message("work").await.unwrap();
    assert_eq!(format_deaths(&delivery), ["wait expired 5", "work rejected 5"]);
    assert_eq!(get_header(&delivery, "x-first-death-queue"), Some(&"work".into_amqp_value()));
}

#[tokio::test]
async fn a_republished_message_starts_a_new_death_history() {
    let (broker, amqp) = start_with_dead_letter_queue(table! { "x-message-ttl" => 100 }).await;
    let mut properties = persistent_properties();
    for _ in 0..3 {
        amqp.publish("", "q", "again", properties).await;
        broker.advance_clock(101);
        let delivery = amqp.get_message("dead").await.unwrap();
        assert_eq!(format_deaths(&delivery), ["q expired 1"]);
        properties = delivery.properties;
    }
}

#[tokio::test]
async fn only_the_copy_that_forms_a_cycle_is_discarded() {
    let (broker, amqp) = start_with_queue(
        table! { "x-message-ttl" => 100, "x-dead-letter-exchange" => "amq.fanout" },
    )
    .await;
    amqp.bind_queue("q", "amq.fanout", "", table! {}).await;
    amqp.declare_bound_queue("observer", "amq.fanout", "").await;
    amqp.publish_to_queue("q", &["a"]).await;
    broker.advance_clock(101);
    assert_eq!(
        (amqp.get_ready_count("q").await, amqp.get_ready_count("observer").await),
        (Some(0), Some(1))
    );
    assert_eq!(broker.get_discard_count(DiscardReason::Cycle), 1);
}

#[tokio::test]
async fn an_unroutable_dead_letter_is_counted() {
    for exchange in ["missing", "amq.direct"] {
        let (broker, amqp) =
            start_with_queue(table! { "x-dead-letter-exchange" => exchange }).await;
        amqp.publish_to_queue("q", &["a"]).await;
        reject(&amqp.get_message("q").await.unwrap()).await;
        assert_eq!(
            (amqp.get_ready_count("q").await, broker.get_discard_count(DiscardReason::Rejected)),
            (Some(0), 1)
        );
    }
}

#[tokio::test]
async fn at_least_once_keeps_a_dead_letter_until_all_its_queues_take_it() {
    let arguments =
        table! { "x-dead-letter-exchange" => "later", "x-dead-letter-strategy" => "at-least-once" };
    let (broker, amqp) = start_with_queue(arguments).await;
    amqp.publish_to_queue("q", &["a", "b"]).await;
    for _ in 0..2 {
        reject(&amqp.get_message("q").await.unwrap()).await;
    }
    amqp.declare_exchange("later", "fanout", table! {}).await;
    amqp.declare_queue("small", table! { "x-max-length" => 1, "x-overflow" => "reject-publish" })
        .await;
    amqp.bind_queue("small", "later", "", table! {}).await;
    amqp.declare_bound_queue("large", "later", "").await;
    for expected in ["a", "b"] {
        wait_until("the retry", async || {
            broker.advance_clock(5001);
            amqp.get_ready_count("large").await == Some(1)
        })
        .await;
        assert_eq!(
            [amqp.drain_queue("large").await, amqp.drain_queue("small").await],
            [[expected]; 2]
        );
    }
    assert!(DiscardReason::ALL.into_iter().all(|reason| broker.get_discard_count(reason) == 0));
}

#[tokio::test]
async fn pending_dead_letters_count_towards_the_length_limit_and_stay_ordered_across_a_restart() {
    let arguments = table! {
        "x-dead-letter-strategy" => "at-least-once", "x-delivery-limit" => 0,
        "x-max-length" => 2, "x-overflow" => "reject-publish-dlx",
    };
    let (broker, amqp) = start_with_queue(add_dead_letter_target("dead", arguments)).await;
    amqp.publish_to_queue("q", &["poison", "rejected"]).await;
    requeue(&amqp.get_message("q").await.unwrap()).await;
    reject(&amqp.get_message("q").await.unwrap()).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    assert!(amqp.publish("", "q", "refused", persistent_properties()).await.is_nack());

    let broker = broker.restart().await;
    let amqp = AmqpClient::connect(&broker).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    amqp.declare_queue("dead", table! {}).await;
    wait_until("the retry", async || {
        broker.advance_clock(5001);
        amqp.get_ready_count("dead").await == Some(3)
    })
    .await;
    for reason in ["delivery_limit", "rejected", "maxlen"] {
        assert_eq!(
            format_deaths(&amqp.get_message("dead").await.unwrap()),
            [format!("q {reason} 1")]
        );
    }
}
