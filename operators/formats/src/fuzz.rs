//! Seeded fuzzing of the parsers and of format detection. `FUZZ_CASES` sets how many cases each test runs.

use std::io::{Seek, Write};

use differential_deltalake_core::error::Result;
use rand::prelude::*;

use crate::csv::{Dialect, Escape};
use crate::*;

const SAMPLES: &[&str] = &[
    "id,name,price,day\n1,\"a, \"\"b\"\"\n\",2.5,2024-01-02\nNA,é,1e3,2024-01-02 03:04:05\n",
    "\u{feff}Title;;\r\n;;\r\nk;x;at\r\n1;1.234,5;13.02.2024 9:05\r\n2;-0,5;1.2.2024\r\n",
    "sep=|\n# note\na| b| c\r1| \"x\"| Feb 1, 2024 1:02:03.5 PM +01:00\r2| 1'234| 1/13/24\r",
    "1\t\"Late\" Show\t\\N\n2\ta\\tb\\\\\t2024-01-02\n3\t12\"\t\\N\n",
    "k,s\n1,\"a \\\"b\\\", c\"\n2,\"\\\\\"\n3,C:\\new\n",
    "{\"k\":1,\"v\":\"a\",\"__op\":\"r\",\"source.lsn\":null}\n{\"k\":1,\"__deleted\":\"true\",\"source.lsn\":2}\n{\"op\":\"t\",\"source\":{\"lsn\":3}}\n",
    "{\"a\":1,\"s\":{\"l\":[1,2.5,null],\"t\":\"2024-01-02T03:04:05Z\"}}\n{\"A\":null,\"s\":{},\"u\":\"\\ud83d\\ude00\"}\n",
    "[ {\"a\": [[{\"b\": true}]]},\n {\"a\": \"]\\\"\", \"n\": 123456789012345678901234567890} ]",
    concat!(
        r#"{"schema":{"type":"struct","fields":[{"type":"struct","field":"after","fields":[{"type":"int32","field":"k"},"#,
        r#"{"type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"},"field":"p"},"#,
        r#"{"type":"struct","name":"io.debezium.data.VariableScaleDecimal","field":"v"},{"type":"array","field":"l","items":"#,
        r#"{"type":"int64","name":"io.debezium.time.MicroTime"}},{"type":"map","field":"m","values":{"type":"int32","#,
        r#""name":"io.debezium.time.Date"}},{"type":"int64","name":"io.debezium.time.NanoTimestamp","field":"t"}]}]},"#,
        r#""payload":{"op":"u","before":{"k":2},"after":{"k":1,"p":"/w==","v":{"scale":1,"value":"AQ=="},"l":[-1],"#,
        r#""m":{"x":3},"t":1000,"s":"__debezium_unavailable_value"},"source":{"lsn":7,"table":"t"}}}"#,
        "\nnull\n{\"op\":\"d\",\"before\":{\"k\":1},\"source\":{\"lsn\":8}}\n"
    ),
];

const FRAGMENTS: &[&[u8]] = &[
    b"\"",
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b" ",
    b"{",
    b"}",
    b"[",
    b"]",
    b"\\",
    b":",
    b".",
    b"/",
    b"-",
    b"+",
    b"e",
    b"T",
    b"0",
    b"null",
    b"\xe9",
    b"\xc2\xa0",
    b"\xe2\x80\x99",
    b"\0",
    b"\x1e",
    b"\x1a",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"99999999999999999999",
    b"-9223372036854775808",
    b"60",
];

pub fn cases() -> u64 {
    std::env::var("FUZZ_CASES").map_or(3000, |cases| cases.parse().unwrap())
}

fn mutated(rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = SAMPLES.choose(rng).unwrap().as_bytes().to_vec();
    for _ in 0..rng.random_range(0..5) {
        let (at, other) = (rng.random_range(0..=bytes.len()), SAMPLES.choose(rng).unwrap().as_bytes());
        let fragment = match rng.random_range(0..4) {
            0 => &[][..],
            1 => &other[rng.random_range(0..other.len() - 20)..][..rng.random_range(0..20)],
            _ => FRAGMENTS.choose(rng).unwrap(),
        };
        let end = if rng.random_bool(0.02) { bytes.len() } else { bytes.len().min(at + rng.random_range(0..3)) };
        bytes.splice(at..end, fragment.iter().copied());
    }
    bytes
}

/// Reads a file with the types that schema inference gives it. Returns the number of rows, and the bad records.
fn read(bytes: &[u8], options: &FileOptions, events: &EventOptions) -> Result<(usize, Vec<BadRecord>)> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    let (extent, conventions) = (Extent::from(0..bytes.len() as u64), &mut Conventions::default());
    let request =
        InferenceRequest { options, conventions, epoch_column: None, events, layouts: &[], adds_columns: false };
    let mut inferred = infer_schema(file.try_clone().unwrap(), &extent, &request, &|_| {})?;
    let mut resolver = LocaleResolver { options, conventions, typed: &|_| None, is_key: &|_| false };
    resolver.resolve(std::slice::from_mut(&mut inferred)).map_err(|(_, error)| error)?;
    let types: Vec<_> = match &inferred.columns {
        InferredColumns::Json(members) => {
            members.names().map(|name| (name.clone(), members.get(name).unwrap().data_type(None))).collect()
        }
        _ => inferred
            .csv_columns()
            .iter()
            .filter(|column| !column.name.is_empty())
            .map(|column| (column.name.clone(), column.candidates.data_type()))
            .collect(),
    };
    let fields = types.iter().map(|(name, data_type)| arrow::datatypes::Field::new(name, data_type.clone(), true));
    differential_deltalake_core::row::schema::stored(&fields.collect())?;
    let column = |(name, data_type)| TargetColumn {
        truncate_timestamps: true,
        ..TargetColumn::plain(&arrow::datatypes::Field::new(name, data_type, true))
    };
    let (reader, mut all) = (
        InputReader::new(&mut inferred, types.into_iter().map(column).collect(), None, options, events, conventions),
        (0, Vec::new()),
    );
    file.rewind().unwrap();
    reader.read(file, &extent, &mut |rows, _| {
        all.0 += rows.batch.num_rows();
        all.1.extend(rows.bad);
        Ok(())
    })?;
    Ok(all)
}

#[test]
fn no_file_causes_a_panic_and_every_value_fits_the_type_that_was_inferred() {
    let mut loaded = 0;
    for seed in 0..cases() {
        let mut rng = StdRng::seed_from_u64(seed);
        let (bytes, mut options) = (mutated(&mut rng), FileOptions::default());
        for (key, value) in [
            ("rejects", "x"),
            ("date_order", "mdy"),
            ("decimal", "comma"),
            ("header_line", "2"),
            ("separator", " "),
            ("no_header", "true"),
            ("escape", "backslash"),
            ("quote", "none"),
        ] {
            if rng.random_bool(if key == "rejects" { 0.8 } else { 0.1 }) {
                options.set(key, value).unwrap();
            }
        }
        let events = EventOptions {
            is_upsert: true,
            keys: vec!["k".into()],
            sequence: vec!["source.lsn".into()],
            ..EventOptions::default()
        };
        let text = String::from_utf8_lossy(&bytes);
        match std::panic::catch_unwind(|| read(&bytes, &options, &events))
            .unwrap_or_else(|_| panic!("seed {seed}: {text:?}"))
        {
            Ok((rows, bad)) => {
                let is_unfit = |bad: &&BadRecord| {
                    ["is not a ", "is not an "].iter().any(|start| bad.parse_error.cause.starts_with(start))
                        && bad.parse_error.column.is_some()
                };
                assert!(
                    text.contains("schema") || bad.iter().find(is_unfit).is_none(),
                    "seed {seed}: {text:?}: {bad:?}"
                );
                loaded += u64::from(rows > 0);
            }
            Err(error) => assert!(!error.to_string().contains("unexpected failure"), "seed {seed}: {text:?}: {error}"),
        }
    }
    assert!(loaded > cases() / 4, "only {loaded} files had rows");
}

#[test]
fn a_block_ends_just_where_a_record_does() {
    for seed in 0..cases() {
        let mut rng = StdRng::seed_from_u64(seed);
        let text: String = (0..rng.random_range(0..24))
            .map(|_| *['"', '"', ',', '\n', '\r', ' ', 'é', '\\'].choose(&mut rng).unwrap())
            .collect();
        let dialect = Dialect {
            separator: *b", ".choose(&mut rng).unwrap(),
            newline: *b"\n\r".choose(&mut rng).unwrap(),
            padded: rng.random(),
            quotes: rng.random(),
            escape: *[Escape::Double, Escape::Spark, Escape::Backslash].choose(&mut rng).unwrap(),
        };
        let parsed = |text: &str| {
            let (mut records, mut fields) = (dialect.records(text, 1), Vec::new());
            let widths: Vec<_> =
                std::iter::from_fn(|| records.next(&mut fields)).map(|record| (record.width, record.quoting)).collect();
            (widths, fields.iter().map(|field| field.text().into_owned()).collect::<Vec<_>>())
        };
        let (first, rest) = text.split_at(dialect.boundary(&text.as_bytes()[..rng.random_range(0..=text.len())]));
        let (first, rest) = (parsed(first), parsed(rest));
        assert_eq!(([first.0, rest.0].concat(), [first.1, rest.1].concat()), parsed(&text), "seed {seed}: {text:?}");
    }
}

#[test]
fn what_the_csv_crate_writes_is_read_back() {
    for seed in 0..cases() {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut value = |_| {
            (0..rng.random_range(0..4))
                .map(|_| *['"', ',', ';', '\n', '\r', ' ', 'é'].choose(&mut rng).unwrap())
                .collect::<String>()
        };
        let (values, separator): (Vec<_>, _) = ((0..9).map(&mut value).collect(), b",;\t"[seed as usize % 3]);
        let end = if seed % 2 == 0 { ::csv::Terminator::CRLF } else { ::csv::Terminator::Any(b'\n') };
        let mut writer = ::csv::WriterBuilder::new().delimiter(separator).terminator(end).from_writer(Vec::new());
        for record in values.chunks(3) {
            writer.write_record(record).unwrap();
        }
        let (text, mut fields) = (String::from_utf8(writer.into_inner().unwrap()).unwrap(), Vec::new());
        let mut records = Dialect { separator, ..Dialect::default() }.records(&text, 1);
        assert_eq!(
            std::iter::from_fn(|| records.next(&mut fields)).map(|record| record.width).collect::<Vec<_>>(),
            [3; 3]
        );
        assert_eq!(fields.iter().map(|field| field.text()).collect::<Vec<_>>(), values, "seed {seed}: {text:?}");
    }
}
