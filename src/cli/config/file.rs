//! Reads the config file. No error quotes a line of it, since the line may contain a secret.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::{Arg, Command};
use toml::de::{DeTable, DeValue};
use trivium_common::{Secret, text_file};

use super::layers::{Entry, compute_similarity, get_flag_name, has_type, is_list, suggest_name};

/// Far more than all settings need, so a larger file is not a config file.
const SIZE_MAX: ByteSize = ByteSize::mib(1);

/// Returns the entries for `command`'s settings in the file at `path`.
pub fn read_entries<'a>(path: &Path, command: &'a Command) -> Result<Vec<Entry<'a>>> {
    let text = text_file::read(path, SIZE_MAX)?;
    let format_location = |offset| {
        format!("{}:{}", path.display(), text_file::get_line_number(text.as_bytes(), offset))
    };
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = error.span().unwrap_or_default().start;
        let line = text
            .lines()
            .nth(text_file::get_line_number(text.as_bytes(), offset) - 1)
            .unwrap_or_default();
        let hint = match line.contains(['\u{a0}', '“', '”']) {
            true => "; the line has a no-break space or curly quotes",
            false => "",
        };
        anyhow!("{}: {}{hint}", format_location(offset), error.message())
    })?;
    let mut pairs = Vec::from_iter(table.get_ref());
    pairs.sort_by_key(|(key, _)| key.span().start);
    let mut entries = Vec::new();
    for (key, value) in pairs {
        let source =
            format!("{}: {}", format_location(key.span().start), key.get_ref().escape_debug());
        let (key, value) = (key.get_ref(), value.get_ref());
        ensure!(!value.is_table(), "{source} is a table, and the file has only top-level keys");
        let Some(setting) = command.get_arguments().find(|setting| get_flag_name(setting) == key)
        else {
            let keys =
                Vec::from_iter(command.get_arguments().map(|arg| get_flag_name(arg).to_owned()));
            bail!(
                "{source} is not a setting{}",
                suggest_name(&keys, |other| compute_similarity(key, other))
            );
        };
        let items = match value {
            DeValue::Array(items) if is_list(setting) => {
                items.iter().map(|item| item.get_ref()).collect()
            }
            _ => vec![value],
        };
        let values = items.into_iter().map(|item| {
            to_flag_value(setting, item, path).ok_or_else(|| {
                anyhow!("{source} cannot be a TOML {}; give a string in quotes", item.type_str())
            })
        });
        entries.push(Entry { setting, values: values.collect::<Result<_>>()?, source });
    }
    Ok(entries)
}

/// Converts `value` to a flag's text. A relative path is resolved against the directory of `file`,
/// not the working directory.
fn to_flag_value(setting: &Arg, value: &DeValue<'_>, file: &Path) -> Option<OsString> {
    let is_path = has_type::<PathBuf>(setting);
    match value {
        DeValue::String(path) if is_path && !path.is_empty() => {
            Some(file.parent()?.join(&**path).into())
        }
        DeValue::String(text) => Some((**text).into()),
        // TOML would normalize a number such as 1_000, and so change the text.
        _ if is_path || has_type::<Secret>(setting) => None,
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string().into())
        }
        DeValue::Boolean(boolean) => Some(boolean.to_string().into()),
        DeValue::Float(_) | DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
