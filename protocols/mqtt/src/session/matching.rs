//! Finds the filters that match a topic, in a sorted list.
//!
//! Filters with the same leading levels are adjacent, so the list is traversed like a trie.

use crate::topic::Filter;
use crate::wire::SubscriptionOptions;

pub type SubscriptionEntry = (Box<str>, SubscriptionOptions);

/// Up to this many filters, a linear scan is faster than the prefix search.
const LINEAR_SEARCH_MAX: usize = 8;

/// Passes the options of each unshared subscription that matches `topic` to `callback`.
pub fn for_each_match(
    list: &[SubscriptionEntry],
    topic: &[u8],
    mut callback: impl FnMut(SubscriptionOptions),
) {
    let mut check_entry = |(filter, options): &SubscriptionEntry| {
        let filter = Filter::new_unchecked(filter);
        if !filter.is_shared() && filter.matches(topic) {
            callback(*options);
        }
    };
    if list.len() <= LINEAR_SEARCH_MAX {
        return list.iter().for_each(check_entry);
    }
    let mut branches = vec![(list, 0, topic.split(|&byte| byte == b'/'))];
    while let Some((branch, offset, mut levels)) = branches.pop() {
        find_prefix_range(branch, offset, b"#").iter().for_each(&mut check_entry);
        let Some(level) = levels.next() else { continue };
        for word in [level, b"+"] {
            let (candidates, end) = (find_prefix_range(branch, offset, word), offset + word.len());
            candidates
                .first()
                .into_iter()
                .filter(|(filter, _)| filter.len() == end)
                .for_each(&mut check_entry);
            let children = find_prefix_range(candidates, end, b"/");
            if !children.is_empty() {
                branches.push((children, end + 1, levels.clone()));
            }
        }
    }
}

/// Given filters that share their first `offset` bytes, returns those that continue with `next`.
fn find_prefix_range<'a>(
    list: &'a [SubscriptionEntry],
    offset: usize,
    next: &[u8],
) -> &'a [SubscriptionEntry] {
    let rest = &list[list.partition_point(|(filter, _)| filter.as_bytes()[offset..] < *next)..];
    &rest[..rest.partition_point(|(filter, _)| filter.as_bytes()[offset..].starts_with(next))]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All names of up to three levels.
    fn generate_names(words: &[&str]) -> Vec<String> {
        let mut names: Vec<String> = words.iter().map(|&word| word.into()).collect();
        for index in 0..words.len() + words.len().pow(2) {
            let parent = names[index].clone();
            names.extend(words.iter().map(|word| format!("{parent}/{word}")));
        }
        names.retain(|name| Filter::parse(name).is_ok());
        names.sort();
        names
    }

    #[test]
    fn prefix_search_matches_linear_search() {
        let filters = generate_names(&["", "a", "a-", "ab", "$share", "+", "#"]);
        let numbered = |(identifier, filter): (u32, String)| {
            (filter.into(), SubscriptionOptions { identifier, ..SubscriptionOptions::default() })
        };
        let list: Vec<SubscriptionEntry> = (0..).zip(filters).map(numbered).collect();
        for topic in generate_names(&["", "a", "a-", "b", "$share"]) {
            let matches = |(filter, _): &&SubscriptionEntry| {
                let filter = Filter::new_unchecked(filter);
                !filter.is_shared() && filter.matches(topic.as_bytes())
            };
            let expected: Vec<_> = list.iter().filter(matches).map(|entry| entry.1).collect();
            let mut found = Vec::new();
            for_each_match(&list, topic.as_bytes(), |options| found.push(options));
            found.sort_by_key(|options| options.identifier);
            assert_eq!(found, expected, "{topic}");
        }
    }
}
