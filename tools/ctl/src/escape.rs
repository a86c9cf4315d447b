//! Escapes untrusted text for printing.

use std::borrow::Cow;

/// Whether `character` could end a cell or a row, control the terminal, or reorder the text after
/// it.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_chars(
    text: &str,
    matches: impl Fn(char) -> bool,
    escape_char: fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(&matches) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if matches(character) {
            safe.push_str(&escape_char(character))
        } else {
            safe.push(character)
        }
    }
    safe.into()
}

/// Escapes `text` for one cell or line. Backslashes are not doubled, so that a pattern prints as it
/// was set.
pub fn escape_text(text: &str) -> Cow<'_, str> {
    replace_chars(text, is_unsafe, |character| character.escape_default().collect())
}

/// Escapes `json` without changing its value. JSON strings cannot contain characters below U+0020,
/// but may contain the other unsafe ones.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    replace_chars(
        json,
        |character| character > ' ' && is_unsafe(character),
        |character| format!("\\u{:04x}", u32::from(character)),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    const HOSTILE: &str = "a\tb\r\n\x1b[2J\u{9b}\x7f\u{202e}\\.é日";

    #[test]
    fn text_escapes_control_characters() {
        assert_eq!(super::escape_text(HOSTILE), r"a\tb\r\n\u{1b}[2J\u{9b}\u{7f}\u{202e}\.é日");
    }

    #[test]
    fn escaped_json_parses_to_same_value() {
        let json = format!("{:#}", json!([HOSTILE]));
        let safe = super::escape_json(&json);
        assert!(!safe.replace('\n', "").contains(super::is_unsafe));
        assert_eq!(safe.parse::<Value>().unwrap(), json!([HOSTILE]));
    }
}
