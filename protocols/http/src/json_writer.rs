//! Writes JSON objects field by field.
//!
//! Each kind of object has one function that describes it to a [`JsonObjectWriter`]. That function
//! serves to write the whole object, to write only the requested `columns`, and to extract a list's
//! sort key, without building a tree of values.

use serde::Serialize;
use serde_json::Value as Json;

use crate::error::{ApiError, Result};
use crate::limits::COLUMNS_MAX;

/// The maximum number of names in a dotted path. It bounds recursion; real paths have up to five.
const PATH_DEPTH_MAX: usize = 8;

/// The requested fields, each with its requested subfields. An empty list selects all fields.
#[derive(Default)]
pub struct Columns(Vec<(String, Columns)>);

static ALL: Columns = Columns(Vec::new());

impl Columns {
    /// Parses a comma-separated list of dotted paths.
    pub fn parse(text: &str) -> Result<Self> {
        let mut paths = Vec::from_iter(text.split(',').filter(|path| !path.is_empty()));
        if paths.len() > COLUMNS_MAX {
            return Err(ApiError::bad_request(format_args!(
                "there are over {COLUMNS_MAX} columns"
            )));
        }
        // Process the path of a whole field after those of its subfields, so that it replaces them.
        paths.sort_by_key(|path| std::cmp::Reverse(path.len()));
        let mut columns = Self::default();
        for path in paths {
            path.splitn(PATH_DEPTH_MAX, '.').fold(&mut columns, Self::get_or_insert).0.clear();
        }
        Ok(columns)
    }

    /// Whether any field that satisfies `predicate` may be requested.
    pub fn has_matching(&self, predicate: impl Fn(&str) -> bool) -> bool {
        self.0.is_empty() || self.0.iter().any(|(name, _)| predicate(name))
    }

    fn get_or_insert(&mut self, name: &str) -> &mut Self {
        let index = self.0.iter().position(|(other, _)| other == name).unwrap_or_else(|| {
            self.0.push((name.into(), Self::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    fn get(&self, [prefix, suffix]: FieldName) -> Option<&Self> {
        let found = self.0.iter().find(|(name, _)| {
            name.len() == prefix.len() + suffix.len() && name.strip_prefix(prefix) == Some(suffix)
        });
        found.map(|(_, columns)| columns).or(self.0.is_empty().then_some(&ALL))
    }
}

/// A field name as a prefix and a suffix, which can be compared without joining them.
type FieldName<'a> = [&'a str; 2];

/// Receives the fields of one JSON object.
pub struct JsonObjectWriter<'a> {
    columns: &'a Columns,
    sink: Sink<'a>,
}

enum Sink<'a> {
    Text(&'a mut Vec<u8>),
    SortValue(&'a mut Json),
}

impl JsonObjectWriter<'_> {
    /// Appends the selected `columns` of an object to `text`.
    pub fn write(
        text: &mut Vec<u8>,
        columns: &Columns,
        describe: impl FnOnce(&mut JsonObjectWriter),
    ) {
        text.push(b'{');
        describe(&mut JsonObjectWriter { columns, sink: Sink::Text(text) });
        text.push(b'}');
    }

    /// Returns the value of one `column` of an object.
    pub fn extract_column(column: &Columns, describe: impl FnOnce(&mut JsonObjectWriter)) -> Json {
        let mut found = Json::Null;
        describe(&mut JsonObjectWriter { columns: column, sink: Sink::SortValue(&mut found) });
        found
    }

    pub fn put(&mut self, name: &str, value: impl Serialize) {
        self.put_with(name, || value);
    }

    /// Writes the field `name`, or omits it if `value` is `None`.
    pub fn put_optional(&mut self, name: &str, value: Option<impl Serialize>) {
        if let Some(value) = value {
            self.put(name, value);
        }
    }

    /// Writes the field `name`, calling `build_value` only if the field is requested.
    pub fn put_with<T: Serialize>(&mut self, name: &str, build_value: impl FnOnce() -> T) {
        let Some(columns) = self.columns.get([name, ""]) else { return };
        let to_json = |value| serde_json::to_value(value).unwrap_or_default();
        match &mut self.sink {
            _ if !columns.0.is_empty() => {
                self.put_object(name, |out| out.put_fields(&to_json(build_value())))
            }
            Sink::SortValue(found) => **found = to_json(build_value()),
            Sink::Text(text) => {
                begin_field(text, [name, ""]);
                append_json(text, build_value());
            }
        }
    }

    /// Writes each field of `object`.
    pub fn put_fields(&mut self, object: &Json) {
        for (name, value) in object.as_object().into_iter().flatten() {
            self.put(name, value);
        }
    }

    pub fn put_object(&mut self, name: &str, describe: impl FnOnce(&mut JsonObjectWriter)) {
        self.put_nested([name, ""], describe);
    }

    /// Writes an array of objects. It cannot be a sort key.
    pub fn put_array<T>(
        &mut self,
        name: &str,
        items: &[T],
        describe: impl Fn(&T, &mut JsonObjectWriter),
    ) {
        if let (Some(columns), Sink::Text(text)) = (self.columns.get([name, ""]), &mut self.sink) {
            begin_field(text, [name, ""]);
            text.push(b'[');
            for item in items {
                append_separator(text);
                Self::write(text, columns, |out| describe(item, out));
            }
            text.push(b']');
        }
    }

    /// Writes `value`, and its `rate` per second in `<name>_details`.
    pub fn put_with_rate(&mut self, name: &str, value: u64, rate: f64) {
        self.put(name, value);
        self.put_details(name, |out| out.put("rate", rate));
    }

    /// Writes the object `<name>_details`, which has the rate and samples of the field `name`.
    pub fn put_details(&mut self, name: &str, describe: impl FnOnce(&mut JsonObjectWriter)) {
        self.put_nested([name, "_details"], describe);
    }

    fn put_nested(&mut self, name: FieldName, describe: impl FnOnce(&mut JsonObjectWriter)) {
        let Some(columns) = self.columns.get(name) else { return };
        match &mut self.sink {
            Sink::SortValue(found) => **found = Self::extract_column(columns, describe),
            Sink::Text(text) => {
                begin_field(text, name);
                Self::write(text, columns, describe);
            }
        }
    }
}

/// Appends a comma, unless an object or an array has just begun.
pub fn append_separator(text: &mut Vec<u8>) {
    if !matches!(text.last(), Some(b'{' | b'[')) {
        text.push(b',');
    }
}

fn begin_field(text: &mut Vec<u8>, [prefix, suffix]: FieldName) {
    append_separator(text);
    append_json(text, format_args!("{prefix}{suffix}"));
    text.push(b':');
}

fn append_json(text: &mut Vec<u8>, value: impl Serialize) {
    serde_json::to_writer(text, &value)
        .expect("all keys are strings, and writing to a Vec cannot fail");
}
