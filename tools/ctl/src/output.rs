//! Standard output in each of `rabbitmqctl`'s formats. All text is escaped here.

use std::cell::Cell;
use std::io::{self, BufWriter, IsTerminal, Write};

use serde_json::{Value, json};

use super::column::{Column, join};
use super::error::{CtlError, ExitStatus, Result};
use super::escape;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Formatter {
    #[default]
    Table,
    PrettyTable,
    Csv,
    Json,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Format {
    /// Omit informational messages
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Omit informational messages and table headers
    #[arg(short, long, global = true)]
    silent: bool,
    /// Omit table headers
    #[arg(long, global = true)]
    no_table_headers: bool,
    /// The output format
    #[arg(long, global = true, value_enum, default_value_t, ignore_case = true)]
    formatter: Formatter,
}

impl Format {
    fn write_table(
        self,
        out: &mut dyn Write,
        rows: &[Value],
        columns: &[Column],
    ) -> io::Result<()> {
        let has_header = !(self.silent || self.no_table_headers || rows.is_empty());
        let header =
            has_header.then(|| columns.iter().map(|column| column.name.to_owned()).collect());
        let cells = |row| {
            columns
                .iter()
                .map(move |column| escape::escape_text(&column.format_text(row)).into_owned())
        };
        let rows_of_cells = rows.iter().map(|row| cells(row).collect::<Vec<_>>());
        match self.formatter {
            Formatter::Table => (header.into_iter().chain(rows_of_cells))
                .try_for_each(|cells| writeln!(out, "{}", cells.join("\t"))),
            Formatter::Csv => header.into_iter().chain(rows_of_cells).try_for_each(|cells| {
                let quote = |cell: String| format!("\"{}\"", cell.replace('"', "\"\""));
                writeln!(out, "{}", join(cells, ",", quote))
            }),
            Formatter::PrettyTable if rows.is_empty() => Ok(()),
            Formatter::PrettyTable => {
                let mut table = comfy_table::Table::new();
                table.load_preset("││──├─┼┤│    ┬┴┌┐└┘").add_rows(rows_of_cells);
                if let Some(header) = header {
                    table.set_header(header);
                }
                writeln!(out, "{table}")
            }
            // Serialize manually, to keep the members in column order.
            Formatter::Json => write_json_list(
                out,
                rows.iter().map(|row| {
                    let member = |column: &Column| {
                        format!("{}:{}", json!(column.name), column.format_json(row))
                    };
                    format!("{{{}}}", join(columns, ",", member))
                }),
            ),
        }
    }
}

fn write_json_list(out: &mut dyn Write, items: impl Iterator<Item = String>) -> io::Result<()> {
    writeln!(out, "[")?;
    for (index, item) in items.enumerate() {
        writeln!(out, "{}{}", if index == 0 { "" } else { "," }, escape::escape_json(&item))?;
    }
    writeln!(out, "]")
}

pub struct Output {
    format: Format,
    has_output: Cell<bool>,
}

impl Output {
    pub fn new(format: Format) -> Self {
        Self { format, has_output: Cell::new(false) }
    }

    pub fn is_json(&self) -> bool {
        self.format.formatter == Formatter::Json
    }

    pub fn is_quiet(&self) -> bool {
        self.format.quiet || self.format.silent
    }

    /// Prints an informational line. Write errors are ignored, since the command must still run.
    pub fn print_banner(&self, line: impl AsRef<str>) {
        if !self.is_quiet() && !matches!(self.format.formatter, Formatter::Json | Formatter::Csv) {
            let _ = writeln!(io::stdout(), "{}", escape::escape_text(line.as_ref()));
        }
    }

    /// Prints a one-line result.
    pub fn print_message(&self, line: impl AsRef<str>) -> Result {
        self.print_result(&json!({"result": "ok", "message": line.as_ref()}), [line])
    }

    /// Prints `json` with the JSON formatter, and `lines` otherwise.
    pub fn print_result(&self, json: &Value, lines: impl IntoIterator<Item: AsRef<str>>) -> Result {
        self.write(|out| match self.is_json() {
            true => writeln!(out, "{}", escape::escape_json(&json.to_string())),
            false => (lines.into_iter())
                .try_for_each(|line| writeln!(out, "{}", escape::escape_text(line.as_ref()))),
        })
    }

    pub fn print_table(&self, rows: &[Value], columns: &[Column]) -> Result {
        self.write(|out| self.format.write_table(out, rows, columns))
    }

    /// Prints a table without a header, as `rabbitmqctl` does for some lists. Scripts parse the
    /// first line of those lists as a row.
    pub fn print_headerless_table(&self, rows: &[Value], columns: &[Column]) -> Result {
        let no_table_headers =
            self.format.no_table_headers || self.format.formatter == Formatter::Table;
        self.write(|out| Format { no_table_headers, ..self.format }.write_table(out, rows, columns))
    }

    /// Prints a table, or with the JSON formatter all fields of `rows` as the broker returned them.
    pub fn print_records(&self, rows: &[Value], columns: &[Column]) -> Result {
        match self.is_json() {
            true => self.write(|out| write_json_list(out, rows.iter().map(Value::to_string))),
            false => self.print_table(rows, columns),
        }
    }

    /// Prints a JSON document, regardless of the formatter.
    pub fn print_json(&self, json: &str) -> Result {
        self.write(|out| writeln!(out, "{}", escape::escape_json(json.trim_end())))
    }

    /// Writes `bytes` unchanged to a file or a pipe, and as an escaped line to a terminal.
    pub fn print_bytes(&self, bytes: &[u8]) -> Result {
        self.write(|out| match io::stdout().is_terminal() {
            true => writeln!(out, "{}", escape::escape_text(&String::from_utf8_lossy(bytes))),
            false => out.write_all(bytes),
        })
    }

    /// Finishes a successful command. With the JSON formatter, prints a default result if nothing
    /// was printed.
    pub fn finish(&self) -> Result {
        match self.is_json() && !self.has_output.get() {
            true => self.print_json(r#"{"result":"ok"}"#),
            false => Ok(()),
        }
    }

    /// Prevents [`Output::finish`] from printing its default result.
    pub fn suppress_default_output(&self) {
        self.has_output.set(true);
    }

    fn write(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result {
        self.has_output.set(true);
        let mut out = BufWriter::new(io::stdout().lock());
        write(&mut out).and_then(|()| out.flush()).map_err(|error| {
            let is_closed = error.kind() == io::ErrorKind::BrokenPipe;
            let exit = if is_closed { ExitStatus::ClosedPipe } else { ExitStatus::Software };
            CtlError::new(exit, format!("cannot write the output: {error}"))
        })
    }
}

/// Writes a line to standard error.
pub fn print_warning(line: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", escape::escape_text(line.as_ref()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::column::build_columns;

    fn render_table(format: Format, rows: &[Value]) -> String {
        let mut out = Vec::new();
        format.write_table(&mut out, rows, &build_columns("name messages", &[])).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn each_formatter_prints_one_line_per_row() {
        let rows = [json!({"name": "q", "messages": 1}), json!({"name": "\t\"\n", "messages": 20})];
        let cases: [(_, &[&str]); 4] = [
            (Formatter::Table, &["name\tmessages", "q\t1", "\\t\"\\n\t20"]),
            (Formatter::Csv, &[r#""name","messages""#, r#""q","1""#, r#""\t""\n","20""#]),
            (
                Formatter::Json,
                &["[", r#"{"name":"q","messages":1}"#, r#",{"name":"\t\"\n","messages":20}"#, "]"],
            ),
            (
                Formatter::PrettyTable,
                &[
                    "┌───────┬──────────┐",
                    "│ name  │ messages │",
                    "├───────┼──────────┤",
                    "│ q     │ 1        │",
                    r#"│ \t"\n │ 20       │"#,
                    "└───────┴──────────┘",
                ],
            ),
        ];
        for (formatter, lines) in cases {
            let printed = render_table(Format { formatter, ..Format::default() }, &rows);
            assert_eq!(printed.lines().collect::<Vec<_>>(), lines);
        }
    }

    #[test]
    fn headers_are_omitted_on_request_or_without_rows() {
        let (default, rows) = (Format::default(), [json!({"name": "q", "messages": 1})]);
        assert_eq!(
            render_table(Format { quiet: true, ..default }, &rows),
            "name\tmessages\nq\t1\n"
        );
        assert_eq!(render_table(Format { silent: true, ..default }, &rows), "q\t1\n");
        assert_eq!(render_table(Format { no_table_headers: true, ..default }, &rows), "q\t1\n");
        assert_eq!(render_table(default, &[]), "");
        assert_eq!(render_table(Format { formatter: Formatter::Json, ..default }, &[]), "[\n]\n");
    }
}
