//! The page's HTML tables, which explain their columns, and turn into cards on a narrow screen.

use maud::{Markup, html};

/// A column's name, and what it means unless that is plain.
pub type Column = (&'static str, &'static str);

pub struct Row {
    /// Unique in its table, and the same after a refresh.
    pub key: String,
    pub cells: Vec<Markup>,
    /// A problem, which is shown below the cells.
    pub problem: Option<String>,
}

impl Row {
    pub fn new(key: impl ToString, cells: impl Into<Vec<Markup>>) -> Self {
        Self { key: key.to_string(), cells: cells.into(), problem: None }
    }
}

pub fn text(text: impl AsRef<str>) -> Markup {
    html! { (text.as_ref()) }
}

pub fn or_dash(value: Option<impl AsRef<str>>) -> Markup {
    value.map_or_else(|| text("–"), text)
}

/// Text of a user's, which may be long and have no spaces.
pub fn name(name: &str) -> Markup {
    html! { span .name { (name) } }
}

/// Lists what some terms mean.
pub fn glossary<'a>(terms: impl IntoIterator<Item = &'a Column>) -> Markup {
    html! { details {
        summary { "What these mean" }
        dl { @for (term, meaning) in terms { @if !meaning.is_empty() { dt { (term) } dd { (meaning) } } } }
    } }
}

/// `terms` are explained together with the columns.
pub fn grid(columns: &[Column], rows: impl IntoIterator<Item = Row>, terms: &[Column]) -> Markup {
    html! {
        table {
            thead { tr { @for (name, meaning) in columns {
                th scope="col" { @if meaning.is_empty() { (name) } @else { abbr title=(meaning) { (name) } } }
            } } }
            @for row in rows { tbody data-key=(row.key) {
                tr { @for ((name, _), cell) in columns.iter().zip(row.cells) { td data-label=(name) { (cell) } } }
                @if let Some(problem) = row.problem { tr { td .error colspan=(columns.len()) { (problem) } } }
            } }
        }
        (glossary(columns.iter().chain(terms)))
    }
}
