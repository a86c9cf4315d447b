//! Lists: filtering by `name`, sorting and pagination, all before any JSON is written.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Range;
use std::time::Instant;

use axum::http::StatusCode;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use trivium_broker::Pattern;
use trivium_broker::admin::ClusterNode;

use crate::context::{JSON, Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::json_writer::{Columns, JsonObjectWriter, append_separator};
use crate::limits::{FILTER_TIMEOUT, PAGE_ITEMS_MAX};
use crate::peers::{Cursor, encode};

const PAGE_ITEMS_DEFAULT: usize = 100;

/// The chunk size of a streamed list.
const CHUNK_BYTES: usize = 256 << 10;

/// The number of items fetched from other nodes at a time, which is about one chunk.
const BATCH_ITEMS: usize = 256;

/// An item of a list. Lists are sorted by vhost and name unless the `sort` parameter is given.
pub trait Row: Send + 'static {
    fn vhost(&self) -> &str {
        ""
    }

    /// The text that the `name` filter matches.
    fn name(&self) -> Cow<'_, str> {
        Cow::default()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter);
}

/// For lists that are always short.
impl Row for Json {
    fn vhost(&self) -> &str {
        self["vhost"].as_str().unwrap_or_default()
    }

    fn name(&self) -> Cow<'_, str> {
        self["name"].as_str().or(self["user"].as_str()).unwrap_or_default().into()
    }

    fn describe(&self, _: &RequestContext, out: &mut JsonObjectWriter) {
        out.put_fields(self);
    }
}

impl RequestContext {
    pub fn reply_with_row(&self, row: impl Row) -> Result<Reply> {
        self.reply_with_object(|out| row.describe(self, out))
    }

    /// Replies with all of `rows`, or with the requested page.
    pub fn reply_with_list<R: Row>(&self, rows: impl IntoIterator<Item = R>) -> Result<Reply> {
        self.merge_rows(rows, std::iter::empty())
    }

    /// Replies with a list to which each node contributes its own `rows`. The other nodes first
    /// send their sort keys, and then serialize only the rows that are in the response.
    pub fn reply_with_cluster_list<R: Row>(
        &self,
        rows: impl IntoIterator<Item = R>,
    ) -> Result<Reply> {
        if !self.is_relayed {
            return self.merge_rows(rows, self.peers());
        }
        let (rows, total) = self.filter_rows(rows)?;
        let end = self.parse_page()?.map_or(usize::MAX, |page| page.index_range().end);
        let entries = self.select_sorted(self.build_sort_entries(&rows)?, 0..end).into_iter();
        let entries =
            entries.map(|(key, vhost, name, index)| (key, vhost.into(), name.into(), index));
        let sort_index =
            encode(&RemoteSortIndex { total, filtered: rows.len(), entries: entries.collect() });
        let fetch_page = move |context: &RequestContext, indexes: &[usize]| {
            let text = |&index: &usize| {
                let (row, mut text) = (rows.get(index)?, Vec::new());
                JsonObjectWriter::write(&mut text, &context.columns, |out| {
                    row.describe(context, out)
                });
                Some(Bytes::from(text))
            };
            Some(encode(&indexes.iter().map(text).collect::<Option<Vec<_>>>()?))
        };
        Ok(Reply::Cursor(sort_index, Box::new(fetch_page)))
    }

    fn merge_rows<'a, R: Row>(
        &self,
        rows: impl IntoIterator<Item = R>,
        nodes: impl Iterator<Item = &'a ClusterNode>,
    ) -> Result<Reply> {
        let ((rows, mut total), page) = (self.filter_rows(rows)?, self.parse_page()?);
        let (mut entries, mut filtered, mut remote) =
            (self.build_sort_entries(&rows)?, rows.len(), Vec::new());
        let mut nodes = nodes.peekable();
        let has_remote_rows = nodes.peek().is_some();
        let (cursors, sort_indexes): (Vec<_>, Vec<RemoteSortIndex>) =
            self.open_cursors(nodes).into_iter().unzip();
        if has_remote_rows {
            self.check_all_responded()?;
        }
        for (cursor, sort_index) in sort_indexes.iter().enumerate() {
            (total, filtered) = (total + sort_index.total, filtered + sort_index.filtered);
            for (key, vhost, name, index) in &sort_index.entries {
                entries.push((key.clone(), vhost, name.into(), rows.len() + remote.len()));
                remote.push((cursor, *index));
            }
        }
        let selected = self.select_sorted(entries, page.map_or(0..usize::MAX, Page::index_range));
        let order = Vec::from_iter(selected.into_iter().map(|(.., index)| index));
        let items = MergedRows { rows, remote, cursors };
        let Some(Page { number, size }) = page else { return Ok(stream_list(order, items)) };
        let page_count = filtered.div_ceil(size);
        if number > page_count.max(1) {
            let reason = format_args!("there is no page {number} of {page_count}");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        }
        let mut items_json = vec![b'['];
        let count = items.write_rows(self, &order, &mut items_json);
        if count < order.len() {
            self.check_all_responded()?;
        }
        let head = format!(
            r#"{{"page":{number},"page_size":{size},"page_count":{page_count},"item_count":{count},"filtered_count":{filtered},"total_count":{total},"items":"#
        );
        Reply::from_response(build_json_response(
            StatusCode::OK,
            [head.as_bytes(), &items_json, b"]}"].concat(),
        ))
    }

    /// Returns the rows that match the `name` parameter, and the row count before filtering.
    fn filter_rows<R: Row>(&self, rows: impl IntoIterator<Item = R>) -> Result<(Vec<R>, usize)> {
        let mut rows = Vec::from_iter(rows);
        let total = rows.len();
        let Some(name_filter) = self.get_query_param("name") else { return Ok((rows, total)) };
        if !self.is_flag_set("use_regex") {
            let name_filter = name_filter.to_lowercase();
            rows.retain(|row| row.name().to_lowercase().contains(&name_filter));
            return Ok((rows, total));
        }
        let pattern = Pattern::new(&format!("(?i){name_filter}"))?;
        let deadline = Instant::now() + FILTER_TIMEOUT;
        rows.retain(|row| Instant::now() < deadline && pattern.matches(&row.name()));
        match Instant::now() < deadline {
            true => Ok((rows, total)),
            false => Err(ApiError::bad_request(format_args!(
                "the regular expression in the name parameter timed out: '{name_filter}'"
            ))),
        }
    }

    fn parse_page(&self) -> Result<Option<Page>> {
        let Some(number) = self.parse_query_number("page")? else { return Ok(None) };
        let size = self.parse_query_number("page_size")?.unwrap_or(PAGE_ITEMS_DEFAULT);
        if number == 0 || !(1..=PAGE_ITEMS_MAX).contains(&size) {
            let reason =
                format_args!("page must be at least 1, and page_size from 1 to {PAGE_ITEMS_MAX}");
            let error = "invalid_pagination_parameters";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, error, reason));
        }
        Ok(Some(Page { number, size }))
    }

    fn build_sort_entries<'a>(&self, rows: &'a [impl Row]) -> Result<Vec<SortEntry<'a>>> {
        let sort = self.get_query_param("sort");
        let column = sort.filter(|&sort| sort != "name").map(Columns::parse).transpose()?;
        let entries = rows.iter().enumerate().map(|(index, row)| {
            let value = column.as_ref().map(|column| {
                JsonObjectWriter::extract_column(column, |out| row.describe(self, out))
            });
            let vhost = if sort == Some("name") { "" } else { row.vhost() };
            (SortKey::from(value.unwrap_or_default()), vhost, row.name(), index)
        });
        Ok(entries.collect())
    }

    /// Returns the sorted entries that a full sort would put in `range`, without sorting the
    /// others.
    fn select_sorted<'a>(
        &self,
        mut entries: Vec<SortEntry<'a>>,
        range: Range<usize>,
    ) -> Vec<SortEntry<'a>> {
        let is_reversed = self.is_flag_set("sort_reverse");
        let order = |a: &_, b: &_| -> Ordering {
            if is_reversed { Ord::cmp(b, a) } else { Ord::cmp(a, b) }
        };
        if range.end < entries.len() {
            entries.select_nth_unstable_by(range.end, order);
            entries.truncate(range.end);
        }
        if (1..entries.len()).contains(&range.start) {
            entries.select_nth_unstable_by(range.start, order);
        }
        entries.drain(..range.start.min(entries.len()));
        entries.sort_unstable_by(order);
        entries
    }
}

#[derive(Clone, Copy)]
struct Page {
    /// Starts at 1.
    number: usize,
    size: usize,
}

impl Page {
    fn index_range(self) -> Range<usize> {
        (self.number - 1).saturating_mul(self.size)..self.number.saturating_mul(self.size)
    }
}

/// A row's sort key, vhost, name and index.
type SortEntry<'a> = (SortKey, &'a str, Cow<'a, str>, usize);

/// Another node's row counts, and the sort entries of its rows that could be in the response.
#[derive(Serialize, Deserialize)]
struct RemoteSortIndex {
    total: usize,
    filtered: usize,
    entries: Vec<(SortKey, String, String, usize)>,
}

/// This node's rows, followed in index order by those of the other nodes.
struct MergedRows<R> {
    rows: Vec<R>,
    /// For each remote row, the index of its cursor and its index within that cursor.
    remote: Vec<(usize, usize)>,
    cursors: Vec<Cursor>,
}

impl<R: Row> MergedRows<R> {
    /// Appends the rows at `indexes` to a JSON array, and returns their count. Rows of an
    /// unreachable node are missing.
    fn write_rows(&self, context: &RequestContext, indexes: &[usize], text: &mut Vec<u8>) -> usize {
        let remote = |index: usize| Some(self.remote[index.checked_sub(self.rows.len())?]);
        let mut indexes_by_cursor = vec![Vec::new(); self.cursors.len()];
        for (cursor, index) in indexes.iter().filter_map(|&index| remote(index)) {
            indexes_by_cursor[cursor].push(index);
        }
        let fetched = context
            .fetch_next_pages::<Vec<Bytes>>(self.cursors.iter().zip(indexes_by_cursor))
            .into_iter();
        let mut fetched =
            Vec::from_iter(fetched.map(|batch| batch.unwrap_or_default().into_iter()));
        let mut count = 0;
        for &index in indexes {
            match remote(index).map(|(cursor, _)| fetched[cursor].next()) {
                Some(None) => continue,
                Some(Some(item)) => {
                    append_separator(text);
                    text.extend_from_slice(&item);
                }
                None => {
                    append_separator(text);
                    JsonObjectWriter::write(text, &context.columns, |out| {
                        self.rows[index].describe(context, out)
                    });
                }
            }
            count += 1;
        }
        count
    }
}

fn stream_list(order: Vec<usize>, items: MergedRows<impl Row>) -> Reply {
    let (mut written_count, mut next_first_byte) = (0, Some(b'['));
    let chunks = move |context: &RequestContext| {
        let (first_byte, mut text) = (next_first_byte.take()?, vec![b'[']);
        while written_count < order.len() && text.len() < CHUNK_BYTES {
            let end = order.len().min(written_count + BATCH_ITEMS);
            if items.write_rows(context, &order[written_count..end], &mut text)
                < end - written_count
            {
                // A node has failed. Without its closing bracket, the list cannot pass for complete.
                return None;
            }
            written_count = end;
        }
        // Only the last chunk can have no item.
        match (first_byte, text.len()) {
            (b',', 1) => text.clear(),
            _ => text[0] = first_byte,
        }
        match written_count == order.len() {
            true => text.push(b']'),
            false => next_first_byte = Some(b','),
        }
        Some(text)
    };
    Reply::Chunked(JSON, Box::new(chunks))
}

/// A value to sort by.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum SortKey {
    Missing,
    /// In thousandths, which is finer than any rate.
    Number(i64),
    Text(Box<str>),
}

impl From<Json> for SortKey {
    fn from(value: Json) -> Self {
        match value {
            Json::Null => Self::Missing,
            Json::Bool(bool) => Self::Number(bool.into()),
            Json::Number(number) => Self::Number((number.as_f64().unwrap_or(0.0) * 1e3) as i64),
            Json::String(text) => Self::Text(text.into()),
            other => Self::Text(other.to_string().into()),
        }
    }
}
