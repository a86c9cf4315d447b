//! Paging, filtering, sorting and columns.

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;

#[tokio::test]
async fn a_list_is_filtered_then_sorted_then_paged() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    for (name, messages) in [("c", 2), ("Ab", 10), ("e", 0), ("ab", 9), ("d", 2)] {
        amqp.declare_queue(name, table! { "x-max-length" => 100 - messages as i64 }).await;
        amqp.publish_to_queue(name, &vec!["x"; messages]).await;
    }
    for (query, names) in [
        ("", "Ab ab c d e"),
        ("sort=messages", "e c d ab Ab"),
        ("sort=arguments.x-max-length", "Ab ab c d e"),
        ("sort=message_stats.publish&sort_reverse=true&page=1&page_size=3", "Ab ab d"),
        ("page=2&page_size=2", "c d"),
        ("page=3&page_size=2", "e"),
        ("page=1&name=AB", "Ab ab"),
        ("page=1&name=%5E%5Bc-d%5D&use_regex=true&pagination=false", "c d"),
        ("page=1&name=none", ""),
    ] {
        let expected = Json::from_iter(names.split_whitespace());
        assert_eq!(
            http.get_field_values(&format!("queues?{query}"), "name").await,
            expected,
            "{query}"
        );
    }
    let page = json!({
        "page": 2, "page_size": 1, "page_count": 2, "item_count": 1, "filtered_count": 2,
        "total_count": 5, "items": [{"name": "ab"}],
    });
    assert_eq!(http.get("queues/%2F?page=2&page_size=1&name=b&columns=name").await, page);
    for query in ["page=2", "page=0", "page=x", "page=1&page_size=501", "name=(&use_regex=true"] {
        http.expect_bad_request("GET", &format!("queues?{query}"), Json::Null).await;
    }
}

#[tokio::test]
async fn columns_are_dotted_paths_on_lists_and_on_single_objects() {
    let (_broker, http) = start_broker().await;
    http.put("queues/%2F/q", json!({"arguments": {"a": 1, "b": 2}})).await;
    let columns =
        "name,arguments.b,message_stats.ack_details.rate,messages_details.x,messages_details";
    let expected = json!({
        "name": "q",
        "arguments": {"b": 2},
        "message_stats": {"ack_details": {"rate": 0.0}},
        "messages_details": {"rate": 0.0},
    });
    assert_eq!(http.get(&format!("queues?columns={columns}")).await, json!([expected]));
    assert_eq!(http.get(&format!("queues/%2F/q?columns={columns}")).await, expected);
    let totals = http.get("overview?columns=object_totals.queues").await;
    assert_eq!(totals, json!({"object_totals": {"queues": 1}}));
}

#[tokio::test]
async fn a_list_streamed_in_many_chunks_is_complete() {
    let (_broker, http) = start_broker().await;
    let names = Json::from_iter((0..1500).map(|number| format!("{number:04}")));
    let queues =
        Json::from_iter(names.as_array().unwrap().iter().map(|name| json!({"name": name})));
    http.post("definitions/%2F", json!({"queues": queues})).await;
    assert_eq!(http.get_field_values("queues", "name").await, names);
}
