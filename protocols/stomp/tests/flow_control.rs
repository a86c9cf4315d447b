//! Tests that a connection waits for syncs and alarms, on a disk that syncs only on request.

use std::sync::Arc;
use std::task::Waker;

use trivium_broker::adapter::{Adapter, Output, Peer, Phase};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::{Broker, Settings};
use trivium_stomp::Stomp;

const PERSISTENT: &str = "SEND\ndestination:q\npersistent:true\n";
const RECEIPT: &str = "RECEIPT\nreceipt-id:r\n\n\0\n";

fn open_broker(disk: &SimulatedDisk) -> Broker {
    let settings = Settings { disk_free_limit_bytes: Some(1 << 20), ..Settings::default() };
    Broker::open(Arc::new(disk.clone()), settings).unwrap()
}

fn connect(broker: &Broker) -> impl Adapter + use<> {
    let peer = Peer::in_process(Waker::noop().clone());
    let mut client = Stomp::new(broker.clone(), &[]).accept(peer);
    assert!(
        exchange_frames(&mut client, "CONNECT\naccept-version:1.2\n\n\0").starts_with("CONNECTED")
    );
    client
}

/// Passes all of `input` to the adapter, and returns its output.
fn exchange_frames(client: &mut impl Adapter, input: &str) -> String {
    let mut output = Output::default();
    assert_eq!(client.receive(input.as_bytes(), &mut output), input.len());
    client.send(&mut output);
    String::from_utf8(output.bytes).unwrap()
}

#[test]
fn receipt_waits_for_sync() {
    for frames in [
        format!("{PERSISTENT}receipt:r\n\n\0"),
        format!("{PERSISTENT}\n\0SEND\ndestination:/topic/t\n\n\0DISCONNECT\nreceipt:r\n\n\0"),
        format!(
            "BEGIN\ntransaction:t\n\n\0{PERSISTENT}transaction:t\nreceipt:r\n\n\0COMMIT\ntransaction:t\n\n\0"
        ),
        format!(
            "BEGIN\ntransaction:t\n\n\0{PERSISTENT}transaction:t\n\n\0COMMIT\ntransaction:t\n\n\0\
             DISCONNECT\nreceipt:r\n\n\0"
        ),
        "SUBSCRIBE\nid:1\ndestination:/topic/t\ndurable:true\nreceipt:r\n\n\0".to_owned(),
    ] {
        let broker = open_broker(&SimulatedDisk::new(0));
        let mut client = connect(&broker);
        exchange_frames(&mut client, "SEND\ndestination:q\n\n\0");
        broker.commit().unwrap();

        // Each frame arrives in a separate read.
        for frame in frames.split_inclusive('\0') {
            assert_eq!(exchange_frames(&mut client, frame), "", "{frames}");
        }
        broker.commit().unwrap();
        assert_eq!(exchange_frames(&mut client, ""), RECEIPT, "{frames}");
    }
}

#[test]
fn alarm_blocks_send_but_not_deliveries() {
    let disk = SimulatedDisk::new(0);
    let broker = open_broker(&disk);
    let mut client = connect(&broker);
    exchange_frames(&mut client, "SEND\ndestination:q\n\nbefore\0");
    disk.set_free_bytes(1 << 10);
    broker.poll_disk_alarm();

    let (subscribe, send) =
        ("SUBSCRIBE\nid:1\ndestination:q\n\n\0", "SEND\ndestination:q\n\nafter\0");
    let consumed = client.receive([subscribe, send].concat().as_bytes(), &mut Output::default());
    assert_eq!((consumed, client.phase()), (subscribe.len(), Phase::Paused));
    let mut output = Output::default();
    client.send(&mut output);
    assert!(output.bytes.ends_with(b"before\0\n"));

    disk.set_free_bytes(1 << 30);
    broker.poll_disk_alarm();
    assert!(exchange_frames(&mut client, send).ends_with("after\0\n"));
    assert_eq!(client.phase(), Phase::Open);
}
