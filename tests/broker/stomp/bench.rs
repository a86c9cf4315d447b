//! The load generator checks count and order, so a short run of it is a test of both sides.

use trivium::Listener;

use crate::harness::{BrokerProcess, HasListeners};

#[test]
fn the_stomp_scenarios_run() {
    let broker = BrokerProcess::start(&[]);
    let listeners = [Listener::Amqp, Listener::Stomp, Listener::WebStomp];
    let mut bench = BrokerProcess::new_command();
    bench.args(["bench", "stomp", "stomp-acked", "amqp-to-stomp", "web-stomp-fanout-1000"]);
    bench.args(["--warmup=0", "--duration=100ms", "--timeout=30s", "--window=20", "--count=20"]);
    bench.args(listeners.map(|listener| format!("--{listener}={}", broker.address(listener))));
    if cfg!(target_os = "linux") {
        bench.arg("web-stomp-idle-10k").arg(format!("--pid={}", broker.pid().as_raw_nonzero()));
    }
    let output = bench.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
