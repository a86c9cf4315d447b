//! A token's permissions, in the format of RabbitMQ's OAuth 2 plugin:
//! `permission:vhost/name` or `permission:vhost/name/key`, each part percent-encoded.

use memchr::memmem;
use percent_encoding::percent_decode_str;

use super::allowed::KeyMatch;
use super::permissions::Permission;

#[derive(Clone)]
pub(crate) struct Scope {
    pub permission: Permission,
    vhost: Glob,
    name: Glob,
    key: Option<Glob>,
}

impl Scope {
    /// Parses `text`, which must not have the resource server's prefix.
    pub fn parse(text: &str) -> Option<Self> {
        let (permission_name, parts) = text.split_once(':')?;
        let permission =
            Permission::ALL.into_iter().find(|permission| permission.name() == permission_name)?;
        let mut parts = parts.split('/').map(Glob::new);
        let (vhost, name, key) = (parts.next()?, parts.next()?, parts.next());
        parts.next().is_none().then_some(Self { permission, vhost, name, key })
    }

    pub fn covers_vhost(&self, vhost: &str) -> bool {
        self.vhost.matches(vhost.as_bytes())
    }

    pub fn covers_name(&self, name: &[u8]) -> bool {
        self.name.matches(name)
    }

    /// Whether `name` is the only name that the scope covers.
    pub fn covers_only(&self, name: &[u8]) -> bool {
        matches!(&*self.name.0, [only] if **only == *name)
    }

    pub fn has_key_part(&self) -> bool {
        self.key.is_some()
    }

    /// Whether the scope has a key part that does not match every key.
    pub fn limits_keys(&self) -> bool {
        self.has_key_part() && !self.covers_all_keys()
    }

    pub fn covers_key(&self, key: &[u8]) -> bool {
        self.key.as_ref().is_some_and(|pattern| pattern.matches(key))
    }

    /// Returns a match if the scope's key part is a literal followed by `*`, and `key` starts with
    /// that literal.
    pub fn find_key_prefix(&self, key: &[u8]) -> Option<KeyMatch<'static>> {
        let [prefix, last] = &*self.key.as_ref()?.0 else { return None };
        (last.is_empty() && key.starts_with(prefix))
            .then_some(KeyMatch::from_prefix_len(prefix.len()))
    }

    pub fn covers_all_names(&self, permission: Permission) -> bool {
        self.permission == permission && self.name.matches_all()
    }

    pub fn covers_all_keys(&self) -> bool {
        self.key.as_ref().is_some_and(Glob::matches_all)
    }
}

/// The literal parts between a pattern's `*` wildcards.
#[derive(Clone)]
struct Glob(Box<[Box<[u8]>]>);

impl Glob {
    fn new(text: &str) -> Self {
        Self(text.split('*').map(|literal| percent_decode_str(literal).collect()).collect())
    }

    fn matches_all(&self) -> bool {
        self.0.len() > 1 && self.0.iter().all(|literal| literal.is_empty())
    }

    fn matches(&self, text: &[u8]) -> bool {
        let [first, middle @ .., last] = &*self.0 else { return *self.0[0] == *text };
        let inner =
            text.strip_prefix(&**first).and_then(|remaining| remaining.strip_suffix(&**last));
        let find_end = |remaining, literal: &[u8]| {
            memmem::find(remaining, literal).map(|offset| offset + literal.len())
        };
        inner
            .and_then(|inner| {
                middle.iter().try_fold(inner, |remaining, literal| {
                    Some(&remaining[find_end(remaining, literal)?..])
                })
            })
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asterisk_is_a_wildcard_unless_percent_encoded() {
        for (pattern, text, expected) in [
            ("*", "", true),
            ("a", "ab", false),
            ("a*a", "a", false),
            ("a*b*c", "a.b.b.c", true),
            ("*b*a*", "ab", false),
            ("%2F", "/", true),
            ("a%2A", "ab", false),
            ("a%2A", "a*", true),
        ] {
            assert_eq!(Glob::new(pattern).matches(text.as_bytes()), expected, "{pattern} {text}");
        }
    }
}
