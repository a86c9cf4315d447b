//! Random loads at once, on all protocols and transports, with little memory and a small disk.

use std::process::Command;

use fastrand::Rng;
use futures_util::future::join_all;
use tempfile::TempDir;

use super::LimitedBroker;
use super::loads::{Endpoint, consume_numbers, get_body_number};
use crate::harness::amqp::*;
use crate::harness::wait_until;

/// The size of the broker's disk.
const DISK_BYTES: usize = 128 << 20;

const BODY_SIZES: [usize; 5] = [16, 3000, 100_000, 1 << 20, 6 << 20];

/// Runs `serve` with a tmpfs of [`DISK_BYTES`] as its data directory, in its own mount namespace.
fn wrap_with_small_disk(serve: Command, data_dir: &TempDir) -> Command {
    let mut command = build_unshare_command();
    command.args([
        "sh",
        "-c",
        &format!("mount -t tmpfs -o size={DISK_BYTES} none \"$0\" && exec \"$@\""),
    ]);
    command.arg(data_dir.path()).arg(serve.get_program()).args(serve.get_args());
    command
}

fn build_unshare_command() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount"]);
    command
}

/// Runs one random load on the topic and queue `name`.
async fn run_random_load(broker: &LimitedBroker, name: String, mut rng: Rng) {
    let endpoints = broker.list_endpoints();
    let (kind, len) = (rng.u32(..4), rng.choice(BODY_SIZES).unwrap());
    let count = ((12 << 20) / len).min(100);
    let mut pick =
        |count| Vec::<Endpoint>::from_iter((0..count).map(|_| *rng.choice(&endpoints).unwrap()));
    match kind {
        // Several publishers build a backlog, and it is consumed.
        0 => {
            let amqp = AmqpClient::connect(&broker.process).await;
            amqp.declare_bound_queue(&name, "amq.topic", &name).await;
            let publishers = pick(4).into_iter().enumerate();
            let publishing = join_all(publishers.map(|(index, endpoint)| {
                endpoint.publish(&name, index * count..(index + 1) * count, len)
            }));
            let (_, mut numbers) =
                tokio::join!(publishing, consume_numbers(&broker.process, &name, 4 * count));
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..4 * count));
        }
        // A broadcast to subscribers that never read.
        1 => {
            let _stalled =
                join_all(pick(20).into_iter().map(|endpoint| endpoint.subscribe(&name))).await;
            pick(1)[0].publish(&name, 0..count, len).await;
        }
        // A broadcast to subscribers that read.
        2 => {
            let subscribers =
                join_all(pick(4).into_iter().map(|endpoint| endpoint.subscribe(&name))).await;
            let receiving = join_all(subscribers.into_iter().map(async |mut subscriber| {
                for number in 0..count {
                    assert_eq!(get_body_number(&subscriber.receive_body().await), number);
                }
            }));
            tokio::join!(pick(1)[0].publish(&name, 0..count, len), receiving);
        }
        // Clients that disconnect in the middle of a message.
        _ => {
            _ = join_all(
                pick(8)
                    .into_iter()
                    .map(async |endpoint| drop(endpoint.begin_upload(2 << 20, 6 << 20).await)),
            )
            .await
        }
    }
}

/// Fills the disk with confirmed messages until its alarm blocks them, and then consumes them.
async fn fill_and_drain_disk(broker: &LimitedBroker, endpoint: Endpoint, has_small_disk: bool) {
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_bound_queue("backlog", "amq.topic", "backlog").await;
    let count_alarms =
        || broker.process.read_log().matches("Disk alarm, publishers are blocked").count();
    let (count, alarm_count) = (DISK_BYTES >> 20, count_alarms());
    let consuming = async {
        wait_until("the disk alarm", async || !has_small_disk || count_alarms() > alarm_count)
            .await;
        consume_numbers(&broker.process, "backlog", count).await
    };
    let ((), numbers) = tokio::join!(endpoint.publish("backlog", 0..count, 1 << 20), consuming);
    assert_eq!(numbers, Vec::from_iter(0..count));
}

/// `TRIVIUM_SEEDS` sets the number of seeds. Where user namespaces are disabled, the disk is not small.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn random_loads_stay_within_the_limits_and_lose_nothing() {
    let has_small_disk =
        build_unshare_command().arg("true").status().is_ok_and(|status| status.success());
    for seed in 0..std::env::var("TRIVIUM_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let wrap = |serve, data_dir: &TempDir| {
            if has_small_disk { wrap_with_small_disk(serve, data_dir) } else { serve }
        };
        let (broker, mut rng) = (LimitedBroker::start_with(wrap).await, Rng::with_seed(seed));
        for round in 0..3 {
            let endpoint = rng.choice(broker.list_endpoints()).unwrap();
            let loads = join_all((0..4).map(|index| {
                run_random_load(&broker, format!("load-{round}-{index}"), rng.fork())
            }));
            let filling = async {
                if round == 1 {
                    fill_and_drain_disk(&broker, endpoint, has_small_disk).await;
                }
            };
            tokio::join!(loads, filling);
            broker.assert_bounded_and_unblocked().await;
        }
    }
}
