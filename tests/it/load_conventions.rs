//! A stream's types and spellings are settled once, and hold for its later files and runs.

use rand::prelude::*;

use crate::support::*;

/// Loads each text in a run of its own, the first with `flags`. It gives the rows, or else the last run's error.
fn in_turn(texts: &[impl AsRef<[u8]>], flags: &str) -> String {
    let table = Table::new();
    let keys = flags.split_once("--set").map_or(String::new(), |(_, keys)| format!("--set{keys}"));
    for (nth, text) in texts.iter().enumerate() {
        let ran = table.load(&[&table.file(&format!("{nth}.txt"), text)], if nth == 0 { flags } else { &keys });
        if ran.code == Some(3) && nth + 1 == texts.len() {
            return ran.stderr;
        }
        ran.ok();
    }
    table.rows().join(" ")
}

#[test]
fn no_two_texts_become_one_key() {
    let flags = "--set merge_keys=k";
    for keys in [["1.1", "1.10"], ["12000", "12E3"], ["-0", "0"], ["1", "NA"], ["1'000", "1000"]] {
        let columns_and_rows = ("k: string".to_owned(), keys.join(" "));
        assert_eq!(loaded(&[format!("k\n{}\n", keys.join("\n"))], flags), columns_and_rows);
    }
    assert_eq!(loaded(&["{\"k\": 1.1}\n{\"k\": 1.10}"], flags).1, "1.1 1.10");
    assert_eq!(loaded(&["k\n1\n-2\n"], flags).0, "k: long");
    for later in ["1.0", "-0", "NA"] {
        let table = Table::new();
        table.load(&[&table.file("a.csv", "k,v\n1,a\n0,a\n")], flags).ok();
        let file = table.file("b.csv", format!("k,v\n{later},b\n1,c\n"));
        table.load(&[&file], &format!("{flags} --rejects /dev/null")).refused(&["`--widen k`"]);
        table.load(&[&file], &format!("{flags} --widen k")).ok();
        assert_eq!((table.rows().len(), table.rows().contains(&"1|c".into())), (3, true));
    }
}

#[test]
fn a_key_that_is_written_as_1_and_as_1_point_0_needs_a_type() {
    for (data_type, expected) in [("long", &["1|b", "2|c"][..]), ("string", &["1.0|b", "1|a", "2.0|c"])] {
        let table = Table::new();
        let files = [table.file("a.csv", "k,v\n1,a\n"), table.file("b.csv", "k,v\n1.0,b\n2.0,c\n")];
        let (files, schema) = ([&*files[0], &*files[1]], format!("schema=k {data_type}"));
        table.load(&files, "--set merge_keys=k").refused(&["like 1.0", &schema]);
        table.load(&files[1..], "--set merge_keys=k").refused(&["like 1.0", &schema]);
        table.load(&[&table.file("c.csv", "k;v\n1,0;a\n")], "--set merge_keys=k").refused(&["like 1.0", &schema]);
        ddlake(&["load", files[0], files[1], "--table", table.name(), "--set", "merge_keys=k", "--set", &schema]).ok();
        assert_eq!(table.rows(), expected);
    }
    assert_eq!(loaded(&["k\n1\n1.0\n1.5\n"], "--set merge_keys=k").1, "1 1.0 1.5");
}

#[test]
fn na_stays_what_its_column_first_made_of_it() {
    assert_eq!(in_turn(&["r,n\nNA,1\n", "r,n\nNA,NA\n"], ""), "NA|1 NA|null");
    assert_eq!(in_turn(&["r,n\nNA,NA\nx,1\n", "r,n\nNA,2\n"], ""), "null|2 null|null x|1");
    assert_eq!(in_turn(&["r,n\nNA,NA\nx,1\n"], "--set merge_keys=r"), "NA|null x|1");
    assert_eq!(in_turn(&["r,n\n-,1\nx,2\n", "r,n\nNA,-\n"], "--null -"), "NA|null null|1 x|2");
}

#[test]
fn a_later_file_is_spelled_as_the_earlier_ones_or_is_refused() {
    let (comma, day_first) = ("k\tx\n1\t2.500,75\n", "k,d\n1,13/02/2024\n");
    assert_eq!(in_turn(&[comma, "k\tx\n2\t1.234\n"], ""), "1|2500.75 2|1234.0");
    assert_eq!(loaded(&["k\tx\n2\t1.234\n", comma], "").1, "1|2500.75 2|1234.0");
    assert_eq!(in_turn(&[comma, "k,x\n2,1.234\n"], ""), "1|2500.75 2|1.234");
    assert_says(&in_turn(&["k\tx\n2\t1.234\n", comma], ""), &["earlier files", "`--decimal comma`"]);
    assert_eq!(in_turn(&["k\tx\n1\t5\n", "k\tx\n2\t1.234\n"], "--decimal comma"), "1|5 2|1234");
    assert_eq!(in_turn(&[day_first, "k,d\n2,01/02/2024\n"], ""), "1|2024-02-13 2|2024-02-01");
    assert_says(&in_turn(&[day_first, "k,d\n2,01/02/2024\n3,02/13/2024\n"], ""), &["`--date-order dmy`"]);
    assert_says(&in_turn(&[day_first, "k,d\n3,02/13/2024\n", "k,d\n2,01/02/2024\n"], ""), &["`--date-order dmy`"]);
    assert_eq!(in_turn(&["k,d\n1,1/2/24\n", "k,d\n2,3/4/24\n"], "--date-order mdy"), "1|2024-01-02 2|2024-03-04");
}

#[test]
fn the_flag_that_an_error_names_widens_a_column_of_any_name() {
    for (name, shown, flag) in [
        ("-x", "`--widen=-x`", "--widen=-x"),
        ("a`b", "`--widen 'a`b'`", "--widen a`b"),
        ("a,b", r#"`--widen '["a,b"]'`"#, r#"--widen ["a,b"]"#),
    ] {
        let table = Table::new();
        table.load(&[&table.file("a.json", format!(r#"{{"{name}": 1}}"#))], "").ok();
        let later = table.file("b.json", format!(r#"{{"{name}": 2.5}}"#));
        table.load(&[&later], "").refused(&[shown]);
        table.load(&[&later], flag).ok();
        assert_eq!(table.rows(), ["1.0", "2.5"]);
    }
}

#[test]
fn widening_to_a_local_timestamp_raises_the_protocol_only_when_asked() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "v\n2024-01-01\n")], "").ok();
    let (later, version) = (table.file("b.csv", "v\n2024-01-01 10:00:00\n"), table.version());
    let load =
        |flags| Running::start(table.load_command(&[&later], flags).args(["--set", "schema=v timestamp_ntz"])).wait();
    load("--widen v").refused(&["delta.feature.timestampNtz=supported"]);
    assert_eq!(table.version(), version);
    load("--widen v --set delta.feature.timestampNtz=supported").ok();
    table.python(
        "assert_reads(table, \"SELECT unnest([TIMESTAMP '2024-01-01', TIMESTAMP '2024-01-01 10:00:00']) AS v\")",
    );
    table.verify();
}

#[test]
fn a_word_in_an_inferred_numeric_key_names_the_flag_that_keeps_its_row() {
    let (table, keys) = (Table::new(), "--set merge_keys=id");
    table.load(&[&table.file("a.csv", "id,v\n1,a\n")], keys).ok();
    let later = table.file("b.csv", "id,v\nA7,b\n");
    table.load(&[&later], keys).refused(&["`--widen id`", "`--rejects`"]);
    table.load(&[&later], &format!("{keys} --widen id")).ok();
    assert_eq!(table.rows(), ["1|a", "A7|b"]);
}

#[test]
fn a_fraction_in_inferred_whole_numbers_is_never_rejected_and_one_flag_widens_them() {
    for flags in ["--rejects /dev/null", "--rejects /dev/null --set merge_keys=k --set change_data_feed=true"] {
        let table = Table::new();
        table.load(&[&table.file("a.csv", "k,price\n1,10\n")], flags).ok();
        let later = table.file("b.csv", "k,price\n2,9.99\n3,oops\n");
        table.load(&[&later], flags).refused(&["line 2", "`--widen price`"]);
        (0..2).for_each(|_| _ = table.load(&[&later], &format!("{flags} --widen price")).ok());
        assert_eq!(
            (table.columns().pop().unwrap(), table.rows()),
            ("price: double?".into(), vec!["1|10.0".into(), "2|9.99".into()])
        );
        table.python("assert_reads(table, 'SELECT * FROM (VALUES (1::BIGINT, 10::DOUBLE), (2, 9.99)) t(k, price)')");
        table.verify();
    }
    let table = Table::new();
    let load = |text, schema: &str, flags| {
        let file = table.file(&format!("{}.csv", files_in(table.scratch.path()).len()), text);
        Running::start(table.load_command(&[&file], flags).args(["--set", &format!("schema={schema}")])).wait().ok()
    };
    load("sku,n,price\n1,1,10\n", "n int, sku string", "");
    assert_says(&load("sku,n,price\n2,1.5,10\n", "sku string", "--rejects /dev/null").stderr, &["rejected 1"]);
    load("sku,n,price\n3,1,9.99\n", "price decimal(9,2)", "--widen price");
    assert_eq!(table.rows(), ["1|1|10.00", "3|1|9.99"]);
}

#[test]
fn a_nested_number_widens_and_a_widening_that_would_alter_a_value_changes_nothing() {
    let table = Table::new();
    table.load(&[&table.file("a.json", r#"{"o": {"p": 1, "q": 1, "l": [1]}, "n": 9007199254740993}"#)], "").ok();
    let later = table.file("b.json", r#"{"o": {"p": 9.99, "l": [0.5]}}"#);
    table.load(&[&later], "").refused(&["`--widen o`"]);
    table.load(&[&later], "--widen o").ok();
    let (rows, last) = (table.rows(), table.file("c.json", r#"{"n": 0.5}"#));
    assert_eq!(rows, ["{p: 1.0, q: 1, l: [1.0]}|9007199254740993", "{p: 9.99, q: null, l: [0.5]}|null"]);
    table.load(&[&last], "--widen n").refused(&["cannot be widened", "decimal(38,6)"]);
    assert_eq!(table.ddlake("read", "--format jsonl").ok().stdout.lines().count(), 2);
}

#[test]
fn a_file_with_no_header_keeps_its_first_row() {
    assert_eq!(loaded(&["1,Oslo\n2,Lima\n"], "--no-header"), ("_c0: long, _c1: string".into(), "1|Oslo 2|Lima".into()));
    assert_eq!(loaded(&["# 1 hit,5\nother,6\n"], "--no-header").1, "# 1 hit|5 other|6");
    assert_eq!(in_turn(&["a,b\n", "c,d\n", "_c0,_c1\ne,f\n"], "--no-header"), "a|b c|d e|f");
    assert_eq!(in_turn(&["city,n\nOslo,1\n", "Lima,2\n"], ""), "Lima|2 Oslo|1");
    assert_eq!(loaded(&["city,n\nOslo,1\n", "Lima,2\n"], "").1, "Lima|2 Oslo|1");
    assert_says(&in_turn(&["a,b\nx,y\n", "c,d\ne,f\n"], "--set schema_evolution=true"), &["`--no-header`"]);
    assert_eq!(loaded(&["city,2023,2024-01-31\nOslo,1,2\n"], "").1, "Oslo|1|2");
}

#[test]
fn unquoted_and_escaped_files_load_as_their_writers_meant_them() {
    let cases = [
        ("k\tv\n1\t\"Late\" Show\n2\t12\"\n", "", "1|\"Late\" Show 2|12\""),
        ("k\tv\n1\t\"Heroes\"\n", "--quote none", "1|\"Heroes\""),
        ("k,v\n1,\"said \\\"hi\\\", \\\\\"\n2,C:\\new\n", "", "1|said \"hi\", \\ 2|C:\\new"),
        ("k\tv\n1\ta\\tb\\nc\\\\\n2\t\\N\n", "", "1|a\tb\nc\\ 2|null"),
        ("k,v\n1,a\\,b\\\nc\n", "", "1|a,b\nc"),
        ("k\tv\n1\tC:\\new\\data\n", "", "1|C:\\new\\data"),
        ("k\tv\n1\t\n2\t\\N\n", "", "1| 2|null"),
        ("k\tv\n1\tC:\\new\n", "--escape backslash", "1|C:\new"),
    ];
    for (text, flags, rows) in cases {
        assert_eq!(loaded(&[text], flags).1, rows, "{text:?}");
    }
    let dump = "k\tv\n1\t\\N\n";
    assert_eq!(in_turn(&[dump, "k\tv\n2\ta\\nb\n", "k\tv\n3\tC:\\new\\data\n"], ""), "1|null 2|a\nb 3|C:\\new\\data");
    assert_eq!(in_turn(&["k\tv\n1\tx\n", "k\tv\n2\tC:\\new\n"], "--escape double"), "1|x 2|C:\\new");
    for text in ["k\tv\n1\tC:\\new\n", "k,v\n1,\\N\n2,C:\\new\n"] {
        assert_says(&in_turn(&[text], ""), &["`--escape double`", "`--escape backslash`"]);
    }
    assert_says(&in_turn(&[format!("{dump}2\t\"hello\"\n")], ""), &["`--quote none`"]);
    assert_eq!(in_turn(&["k\tv\n1\t\"a\" b\n", "k\tv\n2\t\"c\"\n"], ""), "1|\"a\" b 2|\"c\"");
}

#[test]
fn a_legacy_encoding_is_detected_and_holds_for_a_file_that_is_too_short_to_tell() {
    use encoding_rs::{GBK, SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252};
    let cases = [
        (WINDOWS_1251, "Нижний Новгород и Москва", "Я"),
        (WINDOWS_1250, "Zażółć gęślą jaźń w Łodzi", "ł"),
        (WINDOWS_1252, "Crème brûlée à Zürich", "£"),
        (SHIFT_JIS, "東京都の天気予報を表示します", "表"),
        (GBK, "北京市今天的天气非常好", "京"),
    ];
    for (encoding, long, short) in cases {
        let texts =
            [format!("k,v\n1,{long}\n"), format!("k,v\n2,{short}\n")].map(|text| encoding.encode(&text).0.to_vec());
        assert_eq!(in_turn(&texts, ""), format!("1|{long} 2|{short}"));
    }
}

#[test]
fn what_read_writes_loads_back_equal() {
    let texts = [
        "",
        " ",
        "NA",
        "\\N",
        "null",
        "1.10",
        "007",
        "TRUE",
        "01/02/2024",
        "a",
        "b",
        "a,b",
        "\"",
        "x\\\"y",
        "\r\n",
        "# c",
        "é\t;|",
        "\u{1a}",
    ];
    for seed in 0..std::env::var("ROUND_TRIP_SEEDS").map_or(12, |seeds| seeds.parse().unwrap()) {
        let (mut rng, source) = (StdRng::seed_from_u64(seed), Table::new());
        let (width, has_number) = (1 + seed as usize % 2, seed % 4 > 1);
        let few: Vec<_> = (0..4).map(|_| texts.choose(&mut rng).filter(|_| rng.random_bool(0.8))).collect();
        let mut lines = vec![serde_json::json!({"a": "a", "b": "b"}), serde_json::json!({})];
        lines.extend((0..8).map(|n| serde_json::json!({"a": few.choose(&mut rng), "b": few.choose(&mut rng), "n": n})));
        let columns =
            ["a", "b"][..width].iter().copied().chain(has_number.then_some("n")).collect::<Vec<_>>().join(",");
        source.load(&[&source.file("a.json", serde_json::json!(lines).to_string())], "").ok();
        let (expected, file) = (Table::new(), source.file("out.parquet", ""));
        source.ddlake("read", &format!("--columns {columns} --output {file}")).ok();
        expected.load(&[&file], "").ok();
        for format in ["csv", "jsonl"] {
            let text = expected.ddlake("read", &format!("--format {format}")).ok().stdout;
            assert_eq!(loaded(&[&text], "").1, expected.rows().join(" "), "seed {seed}: {text:?}");
        }
    }
    assert_eq!(loaded(&["a,b\n\"1.10\",\"true\"\n"], "").0, "a: string, b: string");
    assert_eq!(loaded(&["a,b\n\"1.10\",\"Oslo\"\n"], "").0, "a: double, b: string");
    let table = Table::new();
    table.python(
        r#"pq.write_table(duck().sql("""SELECT 'nan'::DOUBLE AS x, '\\x00\\x12'::BLOB AS bytes, {'l': [1, NULL], 'b': 'a'::BLOB} AS s,
    MAP {1: 'a,b'} AS m, 1.50::DECIMAL(5, 2) AS d, TIMESTAMP '2024-01-01 01:02:03.5' AS t
    UNION ALL SELECT NULL, NULL, NULL, NULL, NULL, NULL""").to_arrow_table(), table + '.parquet')"#,
    );
    table.load(&[&format!("{}.parquet", table.name())], "").ok();
    let (rows, texts) =
        (table.rows(), ["csv", "jsonl"].map(|format| table.ddlake("read", &format!("--format {format}")).ok().stdout));
    for text in texts {
        table.load(&[&table.file("out", text)], "--set write_mode=overwrite").ok();
        assert_eq!(table.rows(), rows);
    }
}
