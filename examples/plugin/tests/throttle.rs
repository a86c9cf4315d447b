//! Tests the plugin with a manual clock.

use throttling_broker::Throttle;
use trivium::broker::TableBuf;
use trivium::broker::testing::TestExchange;

#[test]
fn a_burst_is_spread_out_even_across_a_crash() {
    let arguments = TableBuf::default().with("x-interval", 1000);
    let mut exchange = TestExchange::declare(Throttle, arguments).unwrap();
    exchange.bind("texts", "sms.*").unwrap();
    exchange.publish("sms.a", "first");
    exchange.publish("sms.a", "second");
    exchange.publish("sms.b", "other");
    exchange.crash();
    exchange.publish("sms.a", "third");
    assert_eq!(exchange.bodies("texts"), ["first", "other"]);

    for next in ["second", "third"] {
        exchange.advance(999);
        assert!(exchange.take("texts").is_empty());
        exchange.advance(1);
        assert_eq!(exchange.bodies("texts"), [next]);
    }
}
