//! Results as a table for a terminal, and as CSV.

use std::fmt;
use std::io::Write;

use tabwriter::TabWriter;

use super::{Figure, Results, Row, heading};

/// Wider tables are continued below.
const MOST_FIGURES_ACROSS: usize = 7;

/// No text of a user's or a server's may move the cursor.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Aligns the cells of `rows` in columns.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut columns = TabWriter::new(Vec::new());
    for cells in rows {
        let line = Vec::from_iter(cells.iter().map(|cell| printable(cell))).join("\t");
        writeln!(columns, "{}", line.trim_end()).expect("a vector takes every write");
    }
    String::from_utf8_lossy(&columns.into_inner().expect("a vector takes every write")).into_owned()
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(Row { facts, .. }) = self.rows.first() {
            let about = format!(
                "{}: {}, Linux {}, numaserve {}",
                facts.host, facts.cpu, facts.kernel, facts.numaserve
            );
            writeln!(out, "{}\n", printable(&about))?;
        }
        let head = ["id", "rounds", "runtime", "settings"].map(String::from).into();
        let about = |row: &Row| {
            vec![row.id.clone(), row.repetitions.to_string(), row.runtime.clone(), row.settings.clone()]
        };
        writeln!(out, "{}", table([head].into_iter().chain(self.rows.iter().map(about))))?;
        for names in self.figure_names().chunks(MOST_FIGURES_ACROSS) {
            let head = ["id".into()].into_iter().chain(names.iter().map(|name| heading(name))).collect();
            let cells = |row: &Row| {
                let figures = names.iter().map(|name| row.figure(name).map_or("-".into(), Figure::to_string));
                [row.id.clone()].into_iter().chain(figures).collect()
            };
            writeln!(out, "{}", table([head].into_iter().chain(self.rows.iter().map(cells))))?;
        }
        let remarks = self.rows.iter().map(|row| vec![row.id.clone(), row.remark()]);
        writeln!(out, "{}", table(remarks.filter(|cells| !cells[1].is_empty())))?;
        writeln!(out, "{}", printable(self.conclusion.as_deref().unwrap_or_default()))
    }
}

/// A heading, and how to get its cell from a row.
type TextColumn = (&'static str, fn(&Row) -> &str);

const TEXT_COLUMNS: [TextColumn; 10] = [
    ("id", |row| &row.id),
    ("settings", |row| &row.settings),
    ("command", |row| &row.command),
    ("host", |row| &row.facts.host),
    ("cpu", |row| &row.facts.cpu),
    ("kernel", |row| &row.facts.kernel),
    ("numaserve", |row| &row.facts.numaserve),
    ("runtime", |row| &row.runtime),
    ("verdict", |row| row.verdict.as_deref().unwrap_or_default()),
    ("failure", |row| row.failure.as_deref().unwrap_or_default()),
];

impl Results {
    pub fn to_csv(&self) -> String {
        let (names, mut csv) = (self.figure_names(), csv::Writer::from_writer(Vec::new()));
        let head = TEXT_COLUMNS.iter().map(|column| column.0).chain(["repetitions"]).map(String::from);
        let of_figures = names.iter().flat_map(|name| [name.to_string(), format!("{name}_deviation")]);
        csv.write_record(head.chain(of_figures)).expect("a vector takes every write");
        for row in &self.rows {
            let texts = TEXT_COLUMNS.iter().map(|(_, text)| escape_formula(text(row)));
            let numbers = names.iter().map(|name| row.figure(name)).flat_map(|figure| {
                [figure.map(|figure| figure.value), figure.and_then(|figure| figure.deviation)]
            });
            let numbers = numbers.map(|number| number.map(|number| number.to_string()).unwrap_or_default());
            let cells = texts.chain([row.repetitions.to_string()]).chain(numbers);
            csv.write_record(cells).expect("every row has every column");
        }
        String::from_utf8_lossy(&csv.into_inner().expect("a vector takes every write")).into()
    }
}

/// A spreadsheet would run a cell that begins as a formula does.
fn escape_formula(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text.into() }
}
