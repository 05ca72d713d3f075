//! CSV is read exactly, or refused with its place.

use std::io::Write;

use crate::support::*;

#[test]
fn types_come_from_every_row_of_every_file() {
    let table = Table::new();
    let many = "1,1,1,2024-01-02,2024-01-02T03:04:05+01:00,true,\n".repeat(20_000);
    let header = "n,late,code,day,at,flag,none\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    writeln!(gzip, "{header}{many}12345678901234567890,0.5,007,,,,").unwrap();
    table
        .load(&[&table.file("a.csv", format!("{header}1,1,1,,,,\n")), &table.file("b.dat", gzip.finish().unwrap())], "")
        .ok();
    let columns =
        "n: decimal(38,0)?, late: double?, code: string?, day: date?, at: timestamp?, flag: boolean?, none: string?";
    assert_eq!(table.columns().join(", "), columns);
    let mut rows = table.rows();
    rows.dedup();
    assert_eq!(
        rows[..2],
        ["12345678901234567890|0.5|007|null|null|null|null", "1|1.0|1|2024-01-02|2024-01-02T02:04:05Z|true|null"]
    );
}

#[test]
fn quotes_line_ends_and_a_byte_order_mark_change_nothing() {
    let table = Table::new();
    let file = table.file("a.csv", "\u{feff}\"k\", v \r\n\r\n1,\"a,\"\"b\"\"\nc\"\r\n\"2\",\"\"\r\n3,\r\n\"\",5'10\"");
    table.load(&[&file], "").ok();
    assert_eq!(
        (table.columns(), table.rows()),
        (
            vec!["k: long?".into(), "v: string?".into()],
            ["1|a,\"b\"\nc", "2|", "3|null", "null|5'10\""].map(String::from).into()
        )
    );
}

#[test]
fn na_is_null_only_in_a_file_that_uses_it_so() {
    let rows = |text: &str, flags: &str| {
        let table = Table::new();
        table.load(&[&table.file("a.csv", text)], flags).ok();
        table.rows().join(" ")
    };
    assert_eq!(rows("n,country\n1,NA\n2,US\n", ""), "1|NA 2|US");
    assert_eq!(rows("n,country\n1,NA\nNA,\"NA\"\n", ""), "1|null null|NA");
    assert_eq!(rows("n,country\n1,NA\n-,US\n", "--null -"), "1|NA null|US");
}

#[test]
fn a_bad_value_is_placed_and_its_epoch_is_not_committed() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "k,v\n1,a\n")], "").ok();
    let bad = table.file("c.csv", format!("k,v\n\n2,\"two\nlines\"\n{}three,c\n", "2,b\n".repeat(20_000)));
    table
        .load(&[&table.file("b.csv", "v,K\n007,2\n"), &bad], "")
        .refused(&["c.csv: line 20005, column `k`: \"three\" is not a long"]);
    assert_eq!(table.rows(), ["1|a", "2|007"]);
}

#[test]
fn a_tables_type_does_not_change_a_value_unless_the_schema_accepts_that() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "k,x,at\n7,0.5,2024-01-01T00:00:00Z\n")], "").ok();
    for (line, value) in [("007,1,", "007"), ("1,9007199254740993,", "993"), ("1,1,2024-01-01 05:00:00", "05:00")] {
        let file = table.file("b.csv", format!("k,x,at\n8,100000000000000000000,\n{line}\n"));
        table.load(&[&file], "").refused(&["b.csv: line 3", value, "as it is written", "schema"]);
    }
    let schema = r#"{"type":"struct","fields":[{"name":"k","type":"long","nullable":true,"metadata":{}}]}"#;
    table.load(&[&table.file("b.csv", "k,x,at\n008,1,\n")], &format!("--set schema={schema}")).ok();
    assert_eq!(table.rows(), ["7|0.5|2024-01-01T00:00:00Z", "8|1.0|null"]);
}

#[test]
fn a_schema_settles_a_columns_type() {
    let table = Table::new();
    let schema = r#"{"type":"struct","fields":[{"name":"p","type":"decimal(5,2)","nullable":false,"metadata":{}}]}"#;
    table.load(&[&table.file("a.csv", "k,p\n1,0.1\n")], &format!("--set schema={schema}")).ok();
    table.load(&[&table.file("b.csv", "k,p\n2,\n")], "").refused(&["line 2, column `p` has no value"]);
    assert_eq!(
        (table.columns(), table.rows()),
        (vec!["k: long?".into(), "p: decimal(5,2)".into()], vec!["1|0.10".into()])
    );
}

#[test]
fn a_file_that_is_broken_or_ambiguous_is_refused_with_the_cause() {
    let table = Table::new();
    let cases: &[(&[u8], &str)] = &[
        (b"", "empty"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"k,v\n1,\0\0\n", "nor text"),
        (b"k,v\n1,2\n3\n", "line 3 does not have the header's 2 fields"),
        (b"k,v\n1,\"5 inch\n2,x\n3,7\" nail\n", "line 2 has text after a closing quote"),
        (b"k\tv\n1\t\"Late\" Show\n2\t\"Heroes\"\n", "`--quote none`"),
        (b"k\tv\ty\n1\t\"Late\t1\n2\tSingle 12\"\t2\n", "one row with line ends in a quoted value, or several"),
        (b"k,tags\n1,\"4,10\"\n2,\"4,1\"\n", "may be a list or a number"),
        (b"A-100,2024-01-05,12.50\nA-101,2024-01-06,3.25\n", "`--no-header`"),
        (b"ann,Oslo\nbob,Oslo\n", "`--no-header`"),
        (b"\0k\0\n\x001", "`--encoding utf-16le`"),
        (b"name;price, eur\nx;1,5\n", "by ',' or by ';'; say which with `--separator`"),
        (b"name\nSmith, Ann\nDoe, Bob\n", "`--header-line 1` or `--header-line 2`"),
        (
            b"k,day\n1,01/02/2024\n2,03/04/2024\n",
            "line 2, column `day`: \"01/02/2024\" may have the day or the month first",
        ),
        (b"k,day\n1,13/02/24\n", "year of two digits; give `--date-order"),
        (b"x,tags\n1.234,\"1,2\"\n", "`--decimal point` or `--decimal comma`"),
        (b"name,age\nbob,NA,\nann,4,\ncy,5,\n", "line 2 does not have"),
        (b"Title\n\nname,2023\nbob,1\n", "`--header-line 3`"),
        (b"k;x\n1;1.234\n", "`--decimal point` or `--decimal comma`"),
        (b"k,x\n1,\"1,234\"\n", "`--decimal point` or `--decimal comma`"),
        (b"[\"a\",1]\n", "JSON"),
        (b"<html>\n", "HTML"),
        (b"1,2.5\n3,4.5\n", "give `--no-header` if it is a row, or `--header-line 1`"),
        (b"k,v\n1,\"open\n2,b\n", "line 2 has a quote that is not closed"),
        (b"k,K\n1,2\n", "two columns"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb", "to its end"),
    ];
    for (content, cause) in cases {
        table.load(&[&table.file("bad.csv", content)], "").refused(&["bad.csv", cause]);
    }
    assert!(!table.exists());
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn the_flights_load_to_the_same_table_in_every_spelling() {
    let (flights, scratch) = (shared("data/flights/flights.csv.gz"), Table::new());
    let code =
        "import spellings, pathlib; spellings.write_all(spellings.flights(sys.argv[1], 23), pathlib.Path(sys.argv[2]))";
    python(code, &[flights.to_str().unwrap(), scratch.name()]);
    let load = |file: &std::path::Path| {
        let (columns, rows) = loaded(&[std::fs::read(file).unwrap()], "");
        (columns.to_lowercase(), rows)
    };
    let (clean, files) = (load(&scratch.path.join("clean")), files_in(&scratch.path));
    assert_says(&clean.0, &["dep_time: long", "time_hour: timestamp, date: date, km: double, note: string"]);
    assert_eq!((files.len(), clean.1.matches("café €").count()), (28, 14_643));
    for file in files {
        let (columns, rows) = load(&file);
        assert_eq!(columns, clean.0, "{file:?}");
        assert!(rows == clean.1, "{file:?} gave {}", &rows[..300]);
    }
}

#[test]
fn a_spelling_is_taken_from_the_file_or_a_flag_and_codes_stay_text() {
    let cases = [
        ("a;b\n1.234;0,5\n", "", "1234|0.5"),
        ("a;b\n1.234;0.5\n", "", "1.234|0.5"),
        ("a;b\n1.234;x\n", "--decimal comma", "1234|x"),
        ("a,b\n\"1,2\",0.5\n", "", "1,2|0.5"),
        ("a,b\n01/02/2024,12/31/2024 1:05 PM\n", "", "2024-01-02|2024-12-31T13:05:00"),
        ("a,b\n01/02/2024,1/2/24\n", "--date-order dmy", "2024-02-01|2024-02-01"),
        ("a,b\n01/02/2024,x\n", "--date-order none", "01/02/2024|x"),
        ("a,b\n01/02/2024,x\nsoon,y\n", "", "01/02/2024|x soon|y"),
        ("ip;version;phone\n192.168.100.200;1.2.3;555 123 456\n", "", "192.168.100.200|1.2.3|555 123 456"),
        ("name\nSmith, Ann\n", "--separator tab", "Smith, Ann"),
        ("x\n1,5\n2\n", "--decimal comma", "1.5 2.0"),
        ("By,me\nOn,Monday\na,b\nx,y\n", "--header-line 3", "x|y"),
        (",a\n0, x\n", "", "0| x"),
        ("name,age,,\nbob,3,,\nann,4,moved,\ncy,5,,\n", "", "ann|4|moved bob|3|null cy|5|null"),
        ("# name,age\nbob,3\nann,4\n", "", "ann|4 bob|3"),
        ("# made by, me\nname,age\nbob,3\n", "", "bob|3"),
        ("score\n1\n\nNA\n5\n", "", "1 5 null"),
        ("\u{feff}\"id\",\"v\"\n1,2\n\u{feff}\"id\",\"v\"\n3,4\n", "", "1|2 3|4"),
        ("[id],[name]\n1,x\n", "", "1|x"),
    ];
    for (text, flags, rows) in cases {
        assert_eq!(loaded(&[text], flags).1, rows, "{text:?}");
    }
    assert_eq!(loaded(&[b"a\n\xb3\n"], "--encoding windows-1250").1, "ł");
}

#[test]
fn the_value_that_makes_a_column_text_is_named() {
    let table = Table::new();
    let ran = table.load(&[&table.file("a.csv", "x,name\n1.5,a\nn/a,b\n2,c\n")], "").ok();
    assert_says(&ran.stderr, &["`x` is text because of \"n/a\" on line 3"]);
    assert!(!ran.stderr.contains("`name`"), "{}", ran.stderr);
}

#[test]
fn a_header_finds_its_columns_however_it_spaces_them() {
    let both = loaded(&["order_id,amount\n1,2\n", "Amount , Order ID\n3.0,1\n"], "--set merge_keys=order_id");
    assert_eq!(both, ("order_id: long, amount: double".into(), "1|3.0".into()));
}

#[test]
fn a_stray_byte_in_utf_8_is_a_bad_record_and_not_another_encoding() {
    let table = Table::new();
    let file = table.file("a.csv", [b"k,v\n1,\xc3\xa9\n", "2,x\n".repeat(400_000).as_bytes(), b"3,\xe9\n"].concat());
    table.load(&[&file], "").refused(&["line 400003", "`--encoding`"]);
    assert!(!table.exists());
}

#[test]
fn a_float_column_refuses_the_digits_that_it_would_lose() {
    let table = Table::new();
    table.python("write_deltalake(table, pa.table({'x': pa.array([1], pa.float32())}))");
    table.load(&[&table.file("a.csv", "x\n0.1\n16777217\n")], "").refused(&["line 3", "as it is written"]);
}
