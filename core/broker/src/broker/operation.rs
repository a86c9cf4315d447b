//! An adapter's call that waits for the cluster, while its connection is paused.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::Broker;
use crate::context::tasks::BoxFuture;

/// A future that has begun and is not ready. It owns the state that it changes, such as a session
/// with its [`Client`](crate::Client), and returns that.
///
/// It is never cancelled halfway, which could leave a queue without its owner or a session claimed. If
/// it is dropped, the broker runs it to its end and drops the result.
pub struct Operation<T: 'static> {
    /// `None` once it has returned its result.
    future: Option<BoxFuture<T>>,
    broker: Broker,
}

/// The result of [`Broker::begin_operation`].
pub enum Begun<T: 'static> {
    /// The future did not have to wait.
    Ready(T),
    /// The adapter pauses, and polls this when it is woken.
    Pending(Box<Operation<T>>),
}

impl Broker {
    /// Polls `future` once. If it has to wait, `waker` is woken when it can continue.
    #[inline]
    pub fn begin_operation<T>(
        &self,
        waker: &Waker,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Begun<T> {
        let mut future: BoxFuture<T> = Box::pin(future);
        match future.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(result) => Begun::Ready(result),
            Poll::Pending => {
                Begun::Pending(Box::new(Operation { future: Some(future), broker: self.clone() }))
            }
        }
    }

    /// Runs `future`, which must not block, on a background thread.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.0.context.spawn(future);
    }
}

impl<T> Operation<T> {
    /// Returns the result, or arranges for `waker` to be woken.
    ///
    /// # Panics
    ///
    /// If it has already returned the result.
    pub fn poll_with(&mut self, waker: &Waker) -> Poll<T> {
        let future = self.future.as_mut().expect("the operation has not returned its result");
        let poll = future.as_mut().poll(&mut Context::from_waker(waker));
        self.future.take_if(|_| poll.is_ready());
        poll
    }
}

impl<T> Future for Operation<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.poll_with(cx.waker())
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.broker.spawn(async move { drop(future.await) });
        }
    }
}
