//! Lets an eviction interrupt the QoS 2 commit that holds its session's lock.
//!
//! A session write that has failed delays the later confirms of its shard until the client is evicted.
//! A commit that waits for one of those confirms would therefore deadlock with the eviction.

use std::task::{Context, Poll, Waker};

use dashmap::DashMap;
use foldhash::fast::RandomState;

use crate::session::Name;

/// Has an entry for each session that has a [`Registration`].
#[derive(Default)]
pub struct Evictions(DashMap<Name, Waiters, RandomState>);

#[derive(Default)]
struct Waiters {
    eviction_count: usize,
    commit_waker: Option<Waker>,
}

/// An eviction that waits for a session's lock, or a commit that holds it.
struct Registration<'a> {
    evictions: &'a Evictions,
    name: &'a Name,
    unregister: fn(&mut Waiters),
}

impl Evictions {
    /// Interrupts the commits of the session `name` until `lock` has acquired its lock.
    pub async fn interrupt_commits_until<T>(
        &self,
        name: &Name,
        lock: impl Future<Output = T>,
    ) -> T {
        let mut waiters = self.0.entry(name.clone()).or_default();
        waiters.eviction_count += 1;
        let commit_waker = waiters.commit_waker.take();
        drop(waiters);
        let unregister = |waiters: &mut Waiters| waiters.eviction_count -= 1;
        let _registration = Registration { evictions: self, name, unregister };
        commit_waker.into_iter().for_each(Waker::wake);
        lock.await
    }

    /// Runs `commit`. Returns `None` if an eviction of the session `name` has interrupted it.
    pub async fn run_interruptibly<T>(
        &self,
        name: &Name,
        commit: impl Future<Output = T>,
    ) -> Option<T> {
        let unregister = |waiters: &mut Waiters| waiters.commit_waker = None;
        let _registration = Registration { evictions: self, name, unregister };
        let mut commit = std::pin::pin!(commit);
        std::future::poll_fn(|cx| match commit.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => self.poll_eviction(name, cx).map(|()| None),
        })
        .await
    }

    fn poll_eviction(&self, name: &Name, cx: &Context<'_>) -> Poll<()> {
        let mut waiters = self.0.entry(name.clone()).or_default();
        waiters.commit_waker = Some(cx.waker().clone());
        if waiters.eviction_count > 0 { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.evictions.0.remove_if_mut(self.name, |_, waiters| {
            (self.unregister)(waiters);
            waiters.eviction_count == 0 && waiters.commit_waker.is_none()
        });
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;

    use super::*;

    #[test]
    fn an_eviction_interrupts_only_the_commit_of_its_session() {
        let (evictions, mut cx) = (Evictions::default(), Context::from_waker(Waker::noop()));
        let (name, other_name) = (Name::new("/", "device"), Name::new("/", "other"));
        {
            let mut commit = pin!(evictions.run_interruptibly(&name, pending::<()>()));
            let mut other_commit = pin!(evictions.run_interruptibly(&other_name, pending::<()>()));
            assert_eq!(commit.as_mut().poll(&mut cx), Poll::Pending);

            let mut eviction = pin!(evictions.interrupt_commits_until(&name, pending::<()>()));
            assert_eq!(eviction.as_mut().poll(&mut cx), Poll::Pending);
            assert_eq!(commit.as_mut().poll(&mut cx), Poll::Ready(None));
            assert_eq!(other_commit.as_mut().poll(&mut cx), Poll::Pending);

            let later_commit = pin!(evictions.run_interruptibly(&name, pending::<()>()));
            assert_eq!(later_commit.poll(&mut cx), Poll::Ready(None));
        }
        assert!(evictions.0.is_empty());
    }
}
