//! STOMP. A test that takes a [`Listener`](trivium::Listener) runs once on each transport.

macro_rules! on_every_transport {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn tcp() {
                super::$test(trivium::Listener::Stomp).await;
            }

            #[tokio::test]
            async fn websocket() {
                super::$test(trivium::Listener::WebStomp).await;
            }
        }
    )+};
}

mod acks;
mod bench;
mod connecting;
mod destinations;
mod frames;
mod headers;
mod mqtt;
mod receipts;
mod transactions;
mod websocket;
