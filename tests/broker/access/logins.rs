//! Passwords, certificates, and clients with neither.

use std::task::{Poll, Waker};

use futures_util::future::join_all;
use trivium::broker::adapter::Peer;
use trivium::broker::{Credentials, Login, PasswordHash};

use super::*;
use crate::harness::mqtt::{Packet, id, message};
use crate::harness::tls::Authority;
use crate::harness::wire::Wire;
use crate::harness::{Process, soon, until};

/// What RabbitMQ 4.2.5 made of [`PASSWORD`].
const HASHES: [(&str, &str); 3] = [
    ("rabbit_password_hashing_sha256", "TZoeEZZuZugcJreIjwCY31gRpduyC43zQbgV64qWacleig4x"),
    (
        "rabbit_password_hashing_sha512",
        "C0KlkiwqwlZAHkb3WWhaMFQwxAZBxLb8+OCk7q60XKRckrvRb4yxTeYgz1syKsMFg+MB7KaQBlLEnh39fxAYIcPjHOY=",
    ),
    ("rabbit_password_hashing_md5", "C6hp4aCql/BiUXxRS7mBj7Y7lWg="),
];

fn tags(names: &[&str]) -> Option<Vec<String>> {
    Some(names.iter().map(|&name| name.into()).collect())
}

fn hash(broker: &Broker, user: &str) -> PasswordHash {
    admin(broker).user_named(user).unwrap().password.unwrap()
}

fn add_manager(broker: &Broker, user: &str) {
    admin(broker)
        .put_user(user, NewPassword::Plain(PASSWORD), tags(&["monitoring", "ops"]))
        .unwrap();
    permit(broker, "/", user, ALL);
}

fn peer_at(address: [u8; 4]) -> Peer {
    Peer { address: (address, 1).into(), ..Peer::in_process(Waker::noop().clone()) }
}

#[tokio::test]
async fn passwords_of_both_kinds_work_across_a_restart_until_they_change() {
    let broker = blunt_broker(|_| ()).await;
    add_user(&broker, "device");
    add_manager(&broker, "manager");
    let broker = broker.restart().await;
    assert_eq!(admin(&broker).user_named("manager").unwrap().tags, ["monitoring", "ops"]);
    for (user, is_argon2) in [("device", false), ("manager", true)] {
        assert_eq!(hash(&broker, user).is_argon2(), is_argon2);
        assert!(!gets_in(&broker, user, "wrong").await);
        assert!(gets_in(&broker, user, PASSWORD).await);
        admin(&broker).put_user(user, NewPassword::Plain("new"), None).unwrap();
        assert_eq!(hash(&broker, user).is_argon2(), is_argon2);
        assert!(!gets_in(&broker, user, PASSWORD).await);
        assert!(gets_in(&broker, user, "new").await);
        admin(&broker).put_user(user, NewPassword::Clear, None).unwrap();
        assert!(!gets_in(&broker, user, "new").await && !gets_in(&broker, user, "").await);
    }
}

#[tokio::test]
async fn a_tag_brings_argon2_at_the_next_login_but_not_for_an_imported_hash() {
    let broker = blunt_broker(|_| ()).await;
    for (algorithm, base64) in HASHES {
        let imported = NewPassword::Hash(PasswordHash::import(base64, Some(algorithm)).unwrap());
        admin(&broker).put_user(algorithm, imported, tags(&["administrator"])).unwrap();
        permit(&broker, "/", algorithm, ALL);
        assert!(gets_in(&broker, algorithm, PASSWORD).await);
        assert!(!gets_in(&broker, algorithm, "wrong").await);
    }
    add_user(&broker, "promoted");
    admin(&broker).put_user("promoted", NewPassword::Keep, tags(&["management"])).unwrap();
    assert!(gets_in(&broker, "promoted", PASSWORD).await);
    until("argon2", async || hash(&broker, "promoted").is_argon2()).await;

    let broker = broker.restart().await;
    assert!(admin(&broker).check_password("promoted", PASSWORD).unwrap());
    for (algorithm, base64) in HASHES {
        let kept = hash(&broker, algorithm);
        assert_eq!((kept.algorithm(), &*kept.to_base64()), (algorithm, base64));
    }
}

#[tokio::test]
async fn what_follows_a_slow_login_waits_for_it() {
    let broker = Broker::start_with(|config| config.settings.access.argon2_throughout = true).await;
    add_user(&broker, "device");
    assert!(hash(&broker, "device").is_argon2());
    let broker = broker.restart().await;
    let mut device = Mqtt::dial(&broker).await;
    device.send(Packet::Connect(signed("device", PASSWORD, passing("d")).into())).await;
    device.begin(message("t", "", AtLeastOnce), id(1)).await;
    assert!(matches!(device.answer().await, Packet::ConnectAck(_)));
    assert!(matches!(device.answer().await, Packet::PublishAck(_)));
}

#[tokio::test]
async fn an_unknown_user_and_a_wrong_password_are_refused_at_the_same_time() {
    let (server, peer) = (Broker::with_manual_clock().await, peer_at([127, 0, 0, 1]));
    let attempt =
        |user| server.server.broker().log_in(Credentials::Password { user, password: b"x" }, &peer);
    let mut logins = ["guest", "nobody"].map(attempt);
    server.advance(999);
    assert!(logins.iter_mut().all(|login| login.poll_with(&peer.waker).is_pending()));
    assert!(gets_in(&server, "guest", "guest").await);
    server.advance(2);
    assert!(logins.iter_mut().all(|it| matches!(it.poll_with(&peer.waker), Poll::Ready(Err(_)))));
}

#[tokio::test]
async fn guesses_are_limited_however_many_come_at_once_and_a_repeat_is_none() {
    let server = Broker::with_manual_clock().await;
    add_user(&server, "fast");
    add_manager(&server, "slow");
    let server = server.restart().await;
    let attempt = |user, password: &str, host| {
        let credentials = Credentials::Password { user, password: password.as_bytes() };
        server.server.broker().log_in(credentials, &peer_at([10, 0, 0, host]))
    };
    let is_in = |mut login: Login| matches!(login.poll_with(Waker::noop()), Poll::Ready(Ok(_)));
    (0..1000).for_each(|_| drop(attempt("fast", "the old one", 1)));
    assert!(is_in(attempt("fast", PASSWORD, 1)));
    for user in ["fast", "slow"] {
        (0..60).for_each(|guess| drop(attempt(user, &guess.to_string(), 1)));
        assert!(soon("another address", attempt(user, PASSWORD, 2)).await.is_ok());
        assert!(!is_in(attempt(user, PASSWORD, 1)));
        server.advance(1000);
        assert!(is_in(attempt(user, PASSWORD, 1)));
    }
}

#[tokio::test]
async fn a_flood_of_wrong_passwords_keeps_nobody_out() {
    let unlimited = std::num::NonZeroU32::MAX;
    let broker =
        blunt_broker(|config| config.settings.access.failed_logins_per_minute = unlimited).await;
    add_manager(&broker, "target");
    add_manager(&broker, "other");
    let server = broker.restart().await;
    let attempt = |user, password: &str, from| {
        let credentials = Credentials::Password { user, password: password.as_bytes() };
        server.server.broker().log_in(credentials, &peer_at(from))
    };
    let flood = Vec::from_iter((0..2000).map(|n| attempt("target", &n.to_string(), [10, 0, 0, 1])));
    let right =
        [attempt("other", PASSWORD, [10, 0, 0, 1]), attempt("target", PASSWORD, [10, 0, 0, 2])];
    assert!(soon("the right ones", join_all(right)).await.iter().all(Result::is_ok));
    assert!(soon("the flood", join_all(flood)).await.iter().all(Result::is_err));
}

#[tokio::test]
async fn a_client_with_no_credentials_is_guest_or_the_anonymous_user() {
    let anonymous = async |broker: &Broker, from| {
        let login = broker.server.broker().log_in(Credentials::Anonymous, &peer_at(from));
        login.await.ok().map(|user| user.name().to_owned())
    };
    let (here, elsewhere) = ([127, 0, 0, 1], [10, 0, 0, 1]);
    let named = |user: &'static str| {
        move |config: &mut trivium::Config| {
            config.settings.access.anonymous_user = Some(user.into())
        }
    };
    let broker = blunt_broker(|_| ()).await;
    assert_eq!(anonymous(&broker, here).await.as_deref(), Some("guest"));
    assert_eq!(anonymous(&broker, elsewhere).await, None);
    admin(&broker).put_user("guest", NewPassword::Plain("private"), None).unwrap();
    assert_eq!(anonymous(&broker, here).await, None);

    let broker = broker.restart_with(named("guest")).await;
    assert_eq!(anonymous(&broker, elsewhere).await, None);
    let broker = broker.restart_with(named("public")).await;
    assert_eq!(anonymous(&broker, here).await, None);
    add_user(&broker, "public");
    assert_eq!(anonymous(&broker, elsewhere).await.as_deref(), Some("public"));
}

#[tokio::test]
async fn a_first_administrator_takes_the_place_of_guest() {
    let variables = [("TRIVIUM_ADMIN_USER", "root"), ("TRIVIUM_ADMIN_PASSWORD", PASSWORD)];
    let broker = Process::start_with_variables(&[], &variables);
    assert!(gets_in(&broker, "root", PASSWORD).await);
    assert!(!gets_in(&broker, "guest", "guest").await);
}

#[tokio::test]
async fn a_certificate_names_its_user() {
    let authority = Authority::new();
    let broker = blunt_broker(|config| authority.secure(config)).await;
    admin(&broker).put_user("device", NewPassword::Clear, None).unwrap();
    permit(&broker, "/", "device", ALL);
    let tunnel = async |name| authority.client(Some(&authority.issue(name))).tunnel(&broker).await;

    let known = tunnel("device").await;
    let (_, answer) = Wire::log_in(&known, "EXTERNAL", b"").await.method().await;
    assert!(format!("{answer:?}").contains("Tune"), "{answer:?}");
    let _clients = (Mqtt::anonymous(&known).await, Stomp::connect(&known, Listener::Stomp).await);
    let connections = admin(&broker).connections(None).unwrap();
    assert_eq!(Vec::from_iter(connections.iter().map(|it| it.user())), ["device"; 2]);

    let unknown = tunnel("stranger").await;
    assert_eq!(Wire::log_in(&unknown, "EXTERNAL", b"").await.closed().await.1, 403);
    assert_eq!(Mqtt::anonymous(&unknown).await.connack.reason_code as u8, 0x86);
    assert_eq!(Wire::log_in(&broker, "EXTERNAL", b"device").await.closed().await.1, 403);
}

#[tokio::test]
async fn users_are_for_administrators_alone() {
    let broker = Broker::start().await;
    add_manager(&broker, "manager");
    let credentials = Credentials::Password { user: "manager", password: PASSWORD.as_bytes() };
    let user = broker.server.broker().log_in(credentials, &peer_at([10, 0, 0, 1])).await.unwrap();
    let manager = broker.server.broker().admin_for(user).unwrap();
    let permissions = admin(&broker).permissions(None, Some("guest")).unwrap().remove(0);
    for outcome in [
        manager.users().map(drop),
        manager.put_user("manager", NewPassword::Keep, tags(&["administrator"])).map(drop),
        manager.delete_user("guest"),
        manager.check_password("guest", "guest").map(drop),
        manager.limit_user("guest", |_| ()),
        manager.permissions(None, None).map(drop),
        manager.set_permissions(&permissions).map(drop),
        manager.clear_permissions("/", "guest"),
        manager.clear_topic_permissions("/", "guest", None),
    ] {
        assert_eq!(outcome.unwrap_err().to_string(), "Not administrator user");
    }
    let unclosed = Permissions { read: "(".into(), ..permissions };
    assert!(admin(&broker).set_permissions(&unclosed).is_err());
}
