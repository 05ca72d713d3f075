//! Prints rows as an aligned table, CSV, JSON Lines or Parquet.

use std::io::{self, Write};

use arrow::array::{Array, ArrayRef, RecordBatch, StructArray};
use arrow::datatypes::{DataType, SchemaRef};
use differential_deltalake_formats::{NULL_MARK, is_value};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use unicode_width::UnicodeWidthStr;

use crate::printable;
use differential_deltalake_formats::value_text::{as_json, as_text};

/// A table is printed in blocks of this many rows, and each block has its own column widths.
const ROWS_PER_BLOCK: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OutputFormat {
    Table,
    Csv,
    Jsonl,
    Parquet,
}

pub type OutputStream = Box<dyn Write + Send>;

pub enum Printer {
    Table {
        out: OutputStream,
        /// The header, followed by the rows that are not printed yet.
        lines: Vec<Vec<String>>,
        /// Whether a block has been printed.
        printed: bool,
    },
    Csv(OutputStream),
    Jsonl(OutputStream),
    Parquet(Box<ArrowWriter<OutputStream>>),
}

pub fn write_aligned(lines: &[Vec<String>], out: &mut dyn Write) -> io::Result<()> {
    let width = |at: usize| lines.iter().map(|line| line[at].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..lines.first().map_or(0, Vec::len)).map(width).collect();
    for line in lines {
        let padded = line.iter().zip(&widths).map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.width()));
        writeln!(out, "{}", padded.collect::<String>().trim_end())?;
    }
    Ok(())
}

fn csv_quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// Quotes a field that a CSV reader could misread: as null, for example, or as a number although it `is_text`.
fn csv_field(text: &str, is_text: bool) -> String {
    let is_special = |c: char| c.is_control() || [',', '"', ';', '|', '\\', '\u{feff}'].contains(&c);
    let is_plain = !text.is_empty() && !text.contains(is_special) && text.trim() == text;
    if is_plain && !(is_text && is_value(text)) { text.into() } else { csv_quoted(text) }
}

fn csv_header(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let field = |name: &str| {
        let is_ambiguous = name.starts_with(['#', '<', '[', '{']) || name.starts_with("sep=") || name == "null";
        if is_ambiguous { csv_quoted(name) } else { csv_field(name, true) }
    };
    names.map(|name| field(name.as_ref())).collect::<Vec<_>>().join(",")
}

/// Formats a row. A CSV reader skips lines that are empty or equal the `header`, so such rows are spelled differently.
fn csv_row<'a>(values: impl Iterator<Item = Option<&'a str>>, is_text: &[bool], header: &str) -> String {
    let field =
        |(value, is_text): (Option<&str>, &bool)| value.map(|text| csv_field(text, *is_text)).unwrap_or_default();
    let mut fields: Vec<_> = values.zip(is_text).map(field).collect();
    if fields.iter().all(String::is_empty) {
        let typed = is_text.iter().position(|is_text| !is_text);
        fields[typed.unwrap_or(0)] = if typed.is_some() { "\"\"" } else { NULL_MARK }.into();
    }
    let line = fields.join(",");
    match line.rsplit_once(',').filter(|_| line == header && !line.ends_with('"')) {
        Some((others, last)) => format!("{others},{}", csv_quoted(last)),
        None if line == header && !line.ends_with('"') => csv_quoted(&line),
        None => line,
    }
}

impl Printer {
    pub fn new(format: OutputFormat, schema: SchemaRef, mut out: OutputStream) -> io::Result<Self> {
        let names = || schema.fields().iter().map(|field| field.name().as_str());
        Ok(match format {
            OutputFormat::Table => Self::Table { out, lines: vec![names().map(printable).collect()], printed: false },
            OutputFormat::Csv => writeln!(out, "{}", csv_header(names())).map(|()| Self::Csv(out))?,
            OutputFormat::Jsonl => Self::Jsonl(out),
            OutputFormat::Parquet => {
                let properties = WriterProperties::builder().set_compression(parquet::basic::Compression::SNAPPY);
                let properties = properties.set_max_row_group_bytes(Some(64 << 20)).build();
                Self::Parquet(ArrowWriter::try_new(out, schema.clone(), Some(properties))?.into())
            }
        })
    }

    pub fn print(&mut self, batch: &RecordBatch) -> io::Result<()> {
        let (fields, rows) = (batch.schema_ref().fields(), 0..batch.num_rows());
        let columns = |is_json: fn(&DataType) -> bool| {
            let format =
                |column: &ArrayRef| if is_json(column.data_type()) { as_json(column) } else { as_text(column) };
            batch.columns().iter().map(format).collect::<Result<Vec<_>, _>>().map_err(io::Error::other)
        };
        match self {
            Self::Table { out, lines, printed } => {
                let columns = columns(|_| false)?;
                for row in rows {
                    lines.push(
                        columns.iter().map(|column| printable(column[row].as_deref().unwrap_or("null"))).collect(),
                    );
                    if lines.len() > ROWS_PER_BLOCK {
                        write_aligned(lines, out)?;
                        lines.truncate(1);
                        *printed = true;
                    }
                }
            }
            Self::Csv(out) => {
                let columns = columns(DataType::is_nested)?;
                let is_text: Vec<_> =
                    fields.iter().map(|own| matches!(own.data_type(), DataType::Utf8 | DataType::Binary)).collect();
                let header = csv_header(fields.iter().map(|field| field.name()));
                for row in rows {
                    writeln!(
                        out,
                        "{}",
                        csv_row(columns.iter().map(|column| column[row].as_deref()), &is_text, &header)
                    )?;
                }
            }
            Self::Jsonl(out) => {
                for row in as_json(&StructArray::from(batch.clone())).map_err(io::Error::other)?.iter().flatten() {
                    writeln!(out, "{row}")?;
                }
            }
            Self::Parquet(writer) => writer.write(batch)?,
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Table { mut out, lines, printed } => {
                write_aligned(if printed && lines.len() == 1 { &[] } else { &lines }, &mut out)
                    .and_then(|()| out.flush())
            }
            Self::Csv(mut out) | Self::Jsonl(mut out) => out.flush(),
            Self::Parquet(writer) => writer.into_inner()?.flush(),
        }
    }
}
