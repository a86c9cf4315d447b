//! A queue's entries at one moment, for a checkpoint or a transfer to another node.

use trivium_store::{RangeUsage, Result, SpaceUsage, SyncPosition};

use super::entry::{Entry, Flags, Seq};
use super::page::Page;
use super::schedule::{ScheduleKey, SchedulePage};
use super::{QueueStorage, journal};

/// All of a queue's entries that have data in the log, including transient ones that were paged
/// out.
#[derive(Default)]
pub(crate) struct QueueSnapshot {
    /// The snapshot includes the journal's commands up to this position.
    pub taken_at: SyncPosition,
    pub(crate) entries: Vec<Entry>,
    pub(crate) pages: Vec<Page>,
    /// The due time of each scheduled entry in `entries`.
    pub(crate) delays: Vec<ScheduleKey>,
    pub(crate) schedule_pages: Vec<SchedulePage>,
    pub(crate) next_seqs: Vec<Seq>,
    /// The commands that a follower has not applied to the other fields yet.
    pub(crate) deferred_commands: Vec<u8>,
}

impl QueueStorage {
    pub fn take_snapshot(&self) -> QueueSnapshot {
        let levels = || self.levels.iter();
        let is_stored = |entry: &&Entry| entry.blob().is_some();
        let in_flight = self.iter_in_flight().filter(is_stored).map(|entry| {
            let mut entry = entry.clone_without_message();
            entry.flags |= Flags::REDELIVERED;
            entry
        });
        let ready = levels()
            .flat_map(|level| level.iter_resident())
            .filter(is_stored)
            .map(Entry::clone_without_message);
        let scheduled = || {
            self.iter_schedules()
                .flat_map(|schedule| &schedule.resident)
                .filter(|(_, entry)| is_stored(entry))
        };
        QueueSnapshot {
            entries: in_flight
                .chain(ready)
                .chain(scheduled().map(|(_, entry)| entry.clone_without_message()))
                .collect(),
            delays: scheduled()
                .filter(|(_, entry)| entry.is_durable() && entry.dead_letter_reason.is_none())
                .map(|(key, _)| *key)
                .collect(),
            schedule_pages: self
                .iter_schedules()
                .flat_map(|schedule| schedule.spilled_pages.values().cloned())
                .collect(),
            pages: levels().flat_map(|level| level.pages.iter().cloned()).collect(),
            next_seqs: levels().map(|level| level.next_seq).collect(),
            deferred_commands: self
                .deferred_changes
                .as_ref()
                .map_or_else(Vec::new, |changes| changes.encode()),
            taken_at: SyncPosition::DONE,
        }
    }
}

impl QueueSnapshot {
    /// Passes the commands that rebuild the durable entries to `write`, in chunks of whole
    /// commands.
    pub fn encode(&self, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const COMMANDS_PER_CHUNK: usize = 1024;
        let mut bytes = Vec::new();
        let mut write_chunk = |put: &dyn Fn(&mut Vec<u8>)| {
            bytes.clear();
            put(&mut bytes);
            write(&bytes)
        };
        write_chunk(&|out| {
            self.next_seqs.iter().for_each(|next| journal::put_next_seq(out, *next))
        })?;
        for entries in self.entries.chunks(COMMANDS_PER_CHUNK) {
            let durable = || entries.iter().filter(|entry| entry.is_durable());
            write_chunk(&|out| durable().for_each(|entry| journal::put_entry(out, entry)))?;
        }
        for pages in self.pages.chunks(COMMANDS_PER_CHUNK) {
            let durable = || pages.iter().filter(|page| page.durable.messages > 0);
            write_chunk(&|out| durable().for_each(|page| journal::put_page(out, page)))?;
        }
        for delays in self.delays.chunks(COMMANDS_PER_CHUNK) {
            write_chunk(&|out| delays.iter().for_each(|&key| journal::put_delay(out, key)))?;
        }
        for schedule_pages in self.schedule_pages.chunks(COMMANDS_PER_CHUNK) {
            let durable = || {
                schedule_pages
                    .iter()
                    .filter(|schedule_page| schedule_page.page.durable.messages > 0)
            };
            write_chunk(&|out| {
                durable().for_each(|schedule_page| journal::put_schedule_page(out, schedule_page))
            })?;
        }
        if self.deferred_commands.is_empty() { Ok(()) } else { write(&self.deferred_commands) }
    }

    /// Yields the pages of the priority levels and of the schedule.
    pub(super) fn iter_pages(&self) -> impl Iterator<Item = &Page> {
        self.pages.iter().chain(self.schedule_pages.iter().map(|schedule_page| &schedule_page.page))
    }

    /// Adds the blobs of the entries, except those in chained pages.
    pub fn add_usage_to(&self, usage: &mut SpaceUsage) {
        let resident: RangeUsage = self.entries.iter().filter_map(Entry::blob).collect();
        usage.add_owner(self.iter_pages().filter_map(Page::get_range_usage).chain([&resident]));
    }
}
