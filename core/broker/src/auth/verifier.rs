//! Runs argon2 for logins on a few dedicated threads, with fair scheduling.
//!
//! The requester with the fewest requests since the queue was last empty goes first, compared by
//! address and then by user. A flooding requester therefore has the lowest priority, and is
//! rejected first when the queue is full.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;

use foldhash::HashMap;
use parking_lot::Mutex;

/// One thread needs about the login timeout to process this many jobs.
const PENDING_JOBS_MAX: usize = 256;

/// Each thread uses 19 MiB, and there is one for every two cores.
const THREADS_MAX: usize = 4;

/// The most addresses and users that are tracked before the counts are reset.
const REQUESTERS_MAX: usize = 1 << 14;

/// A slow job. A rejected job is dropped without running.
type Job = Box<dyn FnOnce() + Send>;

/// A thread pool whose threads exist only while there are jobs.
#[derive(Default)]
pub(crate) struct Verifier(Arc<Mutex<VerifyQueue>>);

#[derive(Default)]
struct VerifyQueue {
    /// In the order of arrival, each with the hashes of its address and its user.
    pending: Vec<([u64; 2], Job)>,
    request_counts: HashMap<u64, u32>,
    thread_count: usize,
}

impl Verifier {
    pub fn submit(&self, network: IpAddr, user: &str, job: impl FnOnce() + Send + 'static) {
        let mut queue = self.0.lock();
        let rejected = queue.push(network, user, Box::new(job));
        let get_core_count = || thread::available_parallelism().map_or(1, usize::from);
        static THREADS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        if queue.thread_count
            < *THREADS.get_or_init(|| (get_core_count() / 2).clamp(1, THREADS_MAX))
        {
            let shared = self.0.clone();
            match thread::Builder::new().name("passwords".into()).spawn(move || run_worker(&shared))
            {
                Ok(_) => queue.thread_count += 1,
                Err(error) => {
                    tracing::error!("cannot start a password verification thread: {error}")
                }
            }
        }
        drop(queue);
        drop(rejected);
    }
}

fn run_worker(shared: &Mutex<VerifyQueue>) {
    let mut queue = shared.lock();
    while let Some(job) = queue.pop() {
        parking_lot::MutexGuard::unlocked(&mut queue, job);
    }
    queue.thread_count -= 1;
    queue.request_counts.clear();
    queue.request_counts.shrink_to_fit();
}

impl VerifyQueue {
    /// Adds `job`. If the queue is then over its limit, removes and returns the job with the lowest
    /// priority.
    fn push(&mut self, network: IpAddr, user: &str, job: Job) -> Option<Job> {
        if self.request_counts.len() >= REQUESTERS_MAX {
            self.request_counts.clear();
        }
        let hasher = self.request_counts.hasher();
        let requesters = [hasher.hash_one(network), hasher.hash_one(user)];
        for requester in requesters {
            let count = self.request_counts.entry(requester).or_default();
            *count = count.saturating_add(1);
        }
        self.pending.push((requesters, job));
        let (_, last) =
            self.iter_sort_keys().max().filter(|_| self.pending.len() > PENDING_JOBS_MAX)?;
        Some(self.pending.remove(last).1)
    }

    fn pop(&mut self) -> Option<Job> {
        let (_, first) = self.iter_sort_keys().min()?;
        Some(self.pending.remove(first).1)
    }

    fn iter_sort_keys(&self) -> impl Iterator<Item = ([u32; 2], usize)> {
        let get_count = |requester| self.request_counts.get(&requester).copied().unwrap_or(0);
        self.pending.iter().map(move |(requesters, _)| requesters.map(get_count)).zip(0..)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn flooding_requester_has_lower_priority_than_other_addresses_and_users() {
        let (mut queue, (sender, receiver)) = (VerifyQueue::default(), mpsc::channel());
        let mut push_job = |last_octet: u8, user: &'static str| {
            let sender = sender.clone();
            queue.push(
                [10, 0, 0, last_octet].into(),
                user,
                Box::new(move || sender.send((last_octet, user)).unwrap()),
            )
        };
        let rejected = (0..2 * PENDING_JOBS_MAX).filter_map(|_| push_job(1, "admin")).count();
        assert_eq!(rejected, PENDING_JOBS_MAX);
        push_job(1, "other");
        push_job(2, "admin");
        assert_eq!(queue.pending.len(), PENDING_JOBS_MAX);
        (0..3).for_each(|_| queue.pop().unwrap()());
        assert_eq!(Vec::from_iter(receiver.try_iter()), [(2, "admin"), (1, "other"), (1, "admin")]);
    }
}
